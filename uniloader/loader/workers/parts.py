"""How the workers that share a request gather their parts, in the slot that will hold its result.

The slot starts with a table: how many parts are complete, and where each lies. The worker that completes the
last takes them all out, so a shared request needs no more memory than any other, and no help from the parent.
"""

import dataclasses
import enum
import fcntl
import functools
import os
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from uniloader.loader.workers.budget import NoRoom
from uniloader.loader.workers.request import Part, Unshareable
from uniloader.loader.workers.shared_memory import (
    Contents,
    Packer,
    Slot,
    aligned,
    is_plain_tensor,
    unpack,
    with_headroom,
)
from uniloader.utils.errors import UserError

_ROW_BYTES = 3 * 8  # a part's start and its `Contents`; the first row has the count
_PLAIN = (
    *(tuple, Mapping, enum.Enum, range, slice, complex, PurePath, np.generic, np.dtype, torch.dtype),
    *(type, types.FunctionType, types.BuiltinFunctionType, functools.partial),  # that rebuild the others
)


def expect_parts(slot: Slot, parts: int) -> None:
    """Prepare a slot, before any worker is told of its part."""
    os.pwrite(slot.descriptor, bytes(_ROW_BYTES * (parts + 1)), 0)


def hand_in(result: Any, part: Part, slot: Slot, lock: int) -> tuple[list[Any] | None, int]:
    """Store a part's result. If it was the last, return those of all parts, and the bytes that they took."""
    packer = _FaithfulPacker()
    with unshareable_if_it_fails("pickling a sample"):
        contents = packer.pack(result)
    with _table(slot, part.parts, lock) as table:
        start = aligned(max(table.nbytes, _end(table)))
        try:
            slot.make_room(end := start + contents.total_bytes)
        except NoRoom as error:
            raise NoRoom(max(error.size, with_headroom(contents.total_bytes * part.parts))) from None
        table[part.number + 1] = start, *contents
    packer.write_into(slot.mapped(end)[start:])
    with _table(slot, part.parts, lock) as table:
        table[0, 0] += 1
    if table[0, 0] < part.parts:
        return None, 0
    memory = slot.mapped(_end(table)).copy()  # the result will be written over them
    with unshareable_if_it_fails("unpickling a sample"):
        return [unpack(memory[start:], Contents(*sizes)) for start, *sizes in table[1:].tolist()], len(memory)


@contextmanager
def unshareable_if_it_fails(step: str) -> Iterator[None]:
    """Have one worker do the whole request if the block fails. A real bug will then be raised again."""
    try:
        yield
    except (Unshareable, UserError):
        raise
    except Exception as error:
        raise Unshareable(f"{step} raised {error!r}") from error


@contextmanager
def _table(slot: Slot, parts: int, lock: int) -> Iterator[Any]:
    # A killed process lets go of this kind of lock. So does one that closes any descriptor of the file, as
    # dropping a mapping would, which is why the slot itself is not locked.
    fcntl.lockf(lock, fcntl.LOCK_EX)
    try:
        rows = bytearray(os.pread(slot.descriptor, _ROW_BYTES * (parts + 1), 0))
        yield np.frombuffer(rows, np.int64).reshape(-1, 3)
        os.pwrite(slot.descriptor, rows, 0)
    finally:
        fcntl.lockf(lock, fcntl.LOCK_UN)


def _end(table: Any) -> int:
    return int((table[1:, 0] + table[1:, 2]).max())


class _FaithfulPacker(Packer):
    """Refuses whatever might not act the same in another process: all but arrays and plain values.

    An object that can be pickled may still be compared by identity, or be a large one that all samples share.
    """

    LEAST_BYTES = 1 << 12

    def reducer_override(self, obj: Any) -> Any:
        is_tensor = is_plain_tensor(obj) and not obj.requires_grad
        if is_tensor or type(obj) is np.ndarray:
            # The axes keep their order in memory, on which the last bits of a sum depend.
            strides = obj.stride() if is_tensor else obj.strides
            order = sorted(range(obj.ndim), key=lambda axis: -abs(strides[axis]))
            if order == sorted(order):
                return super().reducer_override(obj)
            return _permuted, (_permuted(obj, order), np.argsort(order).tolist())
        is_ours = type(obj).__module__.startswith("uniloader.")
        if is_ours or dataclasses.is_dataclass(obj) or isinstance(obj, _PLAIN):
            return NotImplemented
        raise Unshareable(f"a sample holds a {type(obj).__qualname__}, which is not plain data")


def _permuted(array: Any, order: list[int]) -> Any:
    return array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)
