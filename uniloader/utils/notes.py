"""What a reader chose and what it left out, said once for each dataset."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

from uniloader.utils.credentials import redact
from uniloader.utils.errors import printable
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)


class Note(NamedTuple):
    """One remark of a reader. It is a tuple of texts, so an index can keep it as JSON.

    Attributes:
        kind: A `choice` is for the record, and a `warning` is about data that is not used. A `correction`
            says how the records differ from those that the first release read from the same files.
        dataset: What to call the dataset that it is about. Building a dataset fills it in.
    """

    text: str
    kind: Literal["choice", "warning", "correction"] = "choice"
    dataset: str = ""

    def __str__(self) -> str:
        return printable(redact(f"{self.dataset}: {self.text}" if self.dataset else self.text))


_collector: ContextVar[list[Note] | None] = ContextVar("notes", default=None)
_said: ContextVar[set[Note] | None] = ContextVar("notes_said", default=None)


def note(text: str, warn: bool = False) -> None:
    """Say what the dataset that is being built chose or, with `warn`, which data it does not use."""
    repeat([Note(redact(text), "warning" if warn else "choice")])


def note_correction(text: str) -> None:
    """Say how the dataset that is being built differs from what the first release read from its files.

    It is shown only when a loader state of that release is resumed, which then goes on despite the change.
    """
    repeat([Note(redact(text), "correction")])


def repeat(notes: Iterable[Note]) -> None:
    """Pass `notes` to the enclosing `collected` block or, if there is none, to the log."""
    collector = _collector.get()
    for entry in notes:
        if collector is None:
            log(entry)
        elif entry not in collector:
            collector.append(entry)


def log(entry: Note) -> None:
    """Write a note to the log, at the level of its kind."""
    if (said := _said.get()) is not None:
        if entry in said:
            return
        said.add(entry)
    levels = {"choice": logging.INFO, "warning": logging.WARNING, "correction": logging.DEBUG}
    logger.log(levels[entry.kind], "%s", entry)


@contextmanager
def unrepeated(said: set[Note]) -> Iterator[None]:
    """Log only those of the block's notes that are not in `said`, and add them to it."""
    token = _said.set(said)
    try:
        yield
    finally:
        _said.reset(token)


@contextmanager
def collected() -> Iterator[list[Note]]:
    """Gather the block's notes in a list, each once, in place of passing them on.

    A thread's notes are among them if it runs in a copy of the block's `contextvars.Context`.
    """
    token = _collector.set(notes := list[Note]())
    try:
        yield notes
    finally:
        _collector.reset(token)
