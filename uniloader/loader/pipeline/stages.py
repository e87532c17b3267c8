"""From dataset indices to a parcel: the part of a batch's way that runs in a worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.random import Generator

from uniloader.datasets.base import locate, metadata_of
from uniloader.io.caches.base import MediaCache
from uniloader.io.images.media import read_ahead
from uniloader.io.video.clip import worth_reading_ahead
from uniloader.io.video.decoding import Decoding
from uniloader.loader.pipeline.collate import Fault, Parcel
from uniloader.loader.pipeline.frames import DefaultFrames, with_frame_masks
from uniloader.loader.pipeline.plan import group_id, make_sample, missing_fields, open_pixels
from uniloader.structures import Dataset, Record, Sample, Task, Transform
from uniloader.structures.wrappers import Wrapper, members_of
from uniloader.transforms.canvas import Canvas, Geometric, own_pixels, run_chain
from uniloader.transforms.temporal import SampleFrames
from uniloader.utils import activity
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError, ResourceError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import hash_key, keyed_rng

_RUN = 32  # samples whose files are in memory at once
_ENCODE_SALT = hash_key("encode")


class SampleError(RuntimeError):
    """A bug in code, met while loading the sample that the message names."""


@dataclass
class Loaded:
    """One sample, transformed and encoded. `key` is that of its random numbers."""

    index: int
    key: int
    sample: Sample
    item: dict[str, Any]
    canvas: Canvas


@dataclass
class Pipeline:
    """Loads samples of one task. Callers keep the global generators, which this seeds, from harm."""

    name: str
    dataset: Dataset
    task: Task
    transforms: Sequence[Transform]
    training: bool
    exact: bool
    decoding: Decoding = field(default_factory=Decoding)
    cache: MediaCache | None = None

    def load(self, wanted: Sequence[tuple[int, int]], blamed: Mapping[int, Fault]) -> list[Loaded | Fault]:
        """Load each (dataset index, key of its random numbers). Unreadable samples come back as faults."""
        records = [blamed.get(index) or self.record(index, key) for index, key in wanted]
        sound = [record for record in records if isinstance(record, Record) and self._uses_pixels]
        pictures = [worth_reading_ahead(r.video) if r.image is None else r.image for r in sound]
        if self._default_frames is not None and any(record.image is not None for record in sound):
            self._default_frames.look_for_videos(lambda index: blamed.get(index) or self.record(index, 0))
        activity.turn_to(activity.NO_SAMPLE)
        results: list[Loaded | Fault] = []
        with read_ahead(pictures if self.cache is None else self.cache.lacking(pictures)):
            for start in range(0, len(wanted), _RUN):
                results += self._load_run(wanted[start : start + _RUN], records[start : start + _RUN])
        return results

    def record(self, index: int, key: int) -> Record | Fault:
        return self._guarded(index, None, self._record, index, key)

    def collate(self, loaded: Sequence[Loaded], faults: Sequence[Fault] = ()) -> Parcel:
        activity.turn_to(activity.NO_SAMPLE)
        activity.enter("collate")
        samples = [one.sample for one in loaded]
        seed_globals(hash_key("collate", *(one.key for one in loaded)))
        batch = {
            "keys": [sample.record.key for sample in samples],
            "group_ids": torch.tensor([self._group_id(one) for one in loaded]),
        }
        pictures = self._pictures(samples, with_frame_masks(samples, batch))
        if pictures:
            batch["image_sizes"] = torch.tensor([picture.shape[-3:-1] for picture in pictures])
            batch["original_sizes"] = torch.tensor([s.original_size or s.image.shape[-3:-1] for s in samples])
        batch.update(self.task.collate([one.item for one in loaded]))
        return Parcel(
            batch,
            pictures=() if "images" in batch else pictures,
            size_divisor=getattr(self.task, "size_divisor", 0),
            sample_keys=[one.key for one in loaded],
            faults=list(faults),
        )

    @property
    def _uses_pixels(self) -> bool:
        return getattr(self.task, "uses_pixels", True)

    @cached_property
    def _is_built_in_format(self) -> bool:
        return _is_built_in(self.dataset) and not isinstance(self.dataset, Wrapper)

    @cached_property
    def _transforming_may_draw(self) -> bool:
        """Whether others' code, which may use the global generators, can run before a sample is rendered."""
        are_ours = all(isinstance(t, Geometric) and _is_built_in(t) for t in self.transforms)
        return not (are_ours and self._is_built_in_format)

    @cached_property
    def _default_frames(self) -> DefaultFrames | None:
        has_own = any(isinstance(transform, SampleFrames) for transform in self.transforms)
        return None if has_own else DefaultFrames(self.dataset, self.task, self.training)

    def _record(self, index: int, key: int) -> Record:
        if not self._is_built_in_format:  # those draw nothing, and seeding is not free
            seed_globals(hash_key("record", key))
        with _reading():
            record = self.dataset[index]
        if not isinstance(record, Record):
            raise TypeError(f"the dataset returned {type(record).__name__}; it must return a Record")
        return record

    def _load_run(
        self, wanted: Sequence[tuple[int, int]], records: Sequence[Record | Fault]
    ) -> list[Loaded | Fault]:
        """Stage by stage, as a decode sweeps the CPU's caches and slows the Python code that follows it."""
        rngs = [keyed_rng(key) for _, key in wanted]
        results = [
            record
            if isinstance(record, Fault)
            else self._guarded(index, record, self._transform, index, record, key, rng)
            for (index, key), record, rng in zip(wanted, records, rngs, strict=True)
        ]
        for stage in (self._render, self._encode):
            results = [
                one
                if isinstance(one, Fault)
                else self._guarded(one.index, one.sample.record, stage, one, rng)
                for one, rng in zip(results, rngs, strict=True)
            ]
        return results

    def _transform(self, index: int, record: Record, key: int, rng: Generator) -> Loaded:
        if missing := missing_fields(record, self.task.requires):
            raise DataError(f"it has no {' and no '.join(missing)}. Complete or remove the record.")
        if self._transforming_may_draw:
            seed_globals(key)
        with _reading():
            source = open_pixels(record, self.decoding, self.cache) if self._uses_pixels else None
        activity.enter("transform")
        metadata = metadata_of(locate(self.dataset, index)[0])
        canvas = Canvas(source, self.exact)
        sample = make_sample(record, metadata, source, rng if self.training else None)
        if self._default_frames is not None:
            sample = self._default_frames.choose(canvas, sample, rng)
        return Loaded(index, key, run_chain(self.transforms, canvas, sample, rng), {}, canvas)

    def _render(self, one: Loaded, _rng: Generator) -> Loaded:
        # Built-in tasks only look at the image, so they are spared the copy that makes it contiguous.
        one.sample.image = one.canvas.pixels() if _is_built_in(self.task) else own_pixels(one.canvas)
        return one

    def _encode(self, one: Loaded, rng: Generator) -> Loaded:
        activity.enter("encode")
        seed_globals(one.key ^ _ENCODE_SALT)
        one.item = self.task.encode(one.sample, rng)
        return one

    def _guarded(self, index: int, record: Record | None, work: Callable[..., Any], *arguments: Any) -> Any:
        activity.turn_to(index, record.key if record else "")
        try:
            return work(*arguments)
        except DataError as error:
            return Fault(
                index, record.key if record else None, redact(f"{_describe(index, record)}: {error}")
            )
        except (ConfigError, ResourceError) as error:
            raise type(error)(f"task {self.name}, {_describe(index, record)}: {error}") from error
        except Exception as error:
            raise SampleError(f"task {self.name}, {_describe(index, record)}: {error!r}") from error

    def _group_id(self, loaded: Loaded) -> int:
        # An image in memory is known by its dataset and key; equal datasets in a list are still two.
        holder, _ = locate(self.dataset, loaded.index)
        parts = members_of(self.dataset)
        part = next((number for number, candidate in enumerate(parts) if candidate is holder), 0)
        return group_id(loaded.sample.record, f"{part}:{type(holder).__name__}:{len(holder)}")

    def _pictures(self, samples: Sequence[Sample], images: list[Any]) -> list[Any]:
        shapes = (None if image is None else image.shape[:-3] for image in images)
        kinds = {shape: sample.record.key for shape, sample in zip(shapes, samples, strict=True)}
        if len(kinds) > 1:
            found = ", ".join(f"{key} has {_kind_in_words(frames)}" for frames, key in kinds.items())
            raise ConfigError(
                f"task {self.name}: samples of different kinds meet in one batch ({found}). "
                "Give each kind a task of its own, or add SampleFrames to its TRANSFORMS."
            )
        return [] if None in kinds else images


@contextmanager
def _reading() -> Iterator[None]:
    """Users' datasets and `MediaRef`s report unreadable files with the built-in errors."""
    activity.enter("read")
    try:
        yield
    except (ConnectionError, TimeoutError) as error:
        raise ResourceError(f"its storage cannot be reached ({error}). Resume once it is back.") from error
    except OSError as error:
        raise DataError(f"it cannot be read ({error}).") from error


def _is_built_in(component: object) -> bool:
    return type(component).__module__.startswith("uniloader.")


def _describe(index: int, record: Record | None) -> str:
    if record is None:
        return f"record {index}"
    return f"sample {record.key}" + (f" ({redact(str(record.source))})" if record.source else "")


def _kind_in_words(frames: tuple[int, ...] | None) -> str:
    return "no image" if frames is None else f"{frames[0]} frames" if frames else "an image"
