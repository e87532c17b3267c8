"""Reading records as training would, and noting what is wrong with each. It runs in the workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uniloader.datasets.base import locate, metadata_of, spread_indices
from uniloader.inspection.check import annotations
from uniloader.inspection.check.annotations import Geometry
from uniloader.inspection.check.report import Finding
from uniloader.inspection.check.similarity import DECODE_SIDE, Signature, signature_of
from uniloader.inspection.check.sources import Source
from uniloader.io.images.media import location_of, read_ahead
from uniloader.io.storage.errors import MissingFileError
from uniloader.io.video.clip import Clip
from uniloader.loader.pipeline.collate import Fault, Job, Parcel
from uniloader.loader.pipeline.plan import group_id, media_of, missing_fields, open_pixels
from uniloader.loader.pipeline.stages import Pipeline, SampleError
from uniloader.structures import Record
from uniloader.text.encoding import TextEncoder
from uniloader.utils import activity
from uniloader.utils.errors import DataError, ResourceError, UserError

RECORDS_PER_JOB = 64

_FRAMES_DECODED = 8


@dataclass
class Seen:
    """What is known of a record once it has been read."""

    index: int
    key: str | None
    file: str | None = None
    source: str | None = None
    has_media: bool = False
    identity: int | None = None
    signature: Signature | None = None
    findings: list[Finding] = field(default_factory=list)
    texts: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By task: how many texts it has, and how many of them are cut."""


class _Look(NamedTuple):
    geometry: Geometry | None = None
    signature: Signature | None = None
    fault: tuple[str, str] | None = None


def text_encoders(source: Source) -> dict[str, TextEncoder]:
    encoders = {name: getattr(task, "text", None) for name, task in source.tasks.items()}
    return {name: encoder for name, encoder in encoders.items() if isinstance(encoder, TextEncoder)}


@dataclass
class Examiner:
    """A producer for the worker pool. With `signatures` it reads images that no task needs, too."""

    source: Source
    indices: Sequence[int]
    signatures: bool

    def produce(self, job: Job, blamed: Mapping[int, Fault]) -> Parcel:
        source = self.source
        indices = self.indices[job.number * RECORDS_PER_JOB :][:RECORDS_PER_JOB]
        name, task = next(iter(source.tasks.items()))
        pipeline = Pipeline(name, source.dataset, task, [], training=False, exact=False)
        records = [blamed.get(index) or pipeline.record(index, 0) for index in indices]
        activity.turn_to(activity.NO_SAMPLE)
        looks: dict[Any, _Look] = {}  # neighbours often share an image
        with read_ahead([r.image for r in records if isinstance(r, Record) and self._decodes]):
            seen = [
                self._guarded(index, record, looks) for index, record in zip(indices, records, strict=True)
            ]
        return Parcel({"seen": seen})

    @property
    def _needs_pixels(self) -> bool:
        return any(getattr(task, "uses_pixels", True) for task in self.source.tasks.values())

    @property
    def _decodes(self) -> bool:
        return self.signatures or self._needs_pixels

    def _guarded(self, index: int, record: Record | Fault, looks: dict[Any, _Look]) -> Seen:
        if isinstance(record, Fault):
            kind = "crash" if record.blamed else "unreadable_record"
            return Seen(index, record.key, findings=[self.source.finding(kind, record.error, key=record.key)])
        activity.turn_to(index, record.key)
        try:
            return self._examine(index, record, looks)
        except UserError:
            raise
        except Exception as error:
            raise SampleError(f"dataset {self.source.name}, sample {record.key}: {error!r}") from error

    def _examine(self, index: int, record: Record, looks: dict[Any, _Look]) -> Seen:
        media = media_of(record)
        file = location_of(media[0] if isinstance(media, list | tuple) and media else media)
        seen = Seen(index, record.key, file, None if record.source is None else str(record.source))
        seen.has_media = media is not None
        if record.media_id is not None or file is not None:
            seen.identity = group_id(record, f"{self.source.stage} {self.source.name}")
        look = _Look()
        if media is not None and self._decodes:
            same = (file, seen.identity) if file and record.image is not None else index
            look = looks[same] = looks.get(same) or self._look_at(record)
        seen.signature = look.signature

        def note(kind: str, message: str, **fields: Any) -> None:
            where = {"key": record.key, "file": file, "source": seen.source}
            seen.findings.append(self.source.finding(kind, message, **where, **fields))

        metadata = metadata_of(locate(self.source.dataset, index)[0])
        faults = [look.fault] if look.fault and self._needs_pixels else []
        faults += annotations.geometry_faults(record, metadata, look.geometry) if look.geometry else ()
        faults += annotations.region_faults(record, metadata, look.geometry)
        for kind, message in (*faults, *annotations.caption_faults(record)):
            note(kind, message)
        lacking = {name: missing_fields(record, task.requires) for name, task in self.source.tasks.items()}
        for absent in dict.fromkeys(name for names in lacking.values() for name in names):
            note(
                "empty_caption" if absent == "captions" else "missing_field",
                f"it has no {absent}. Complete or remove the record.",
                tasks=[name for name, names in lacking.items() if absent in names],
            )
        texts = [caption for caption in record.captions if isinstance(caption, str)]
        lengths: dict[int, list[int]] = {}
        for name, encoder in text_encoders(self.source).items():
            tokenizer = encoder.tokenizer
            if id(tokenizer) not in lengths:
                lengths[id(tokenizer)] = [len(tokenizer.tokenize(text)[0]) for text in texts]
            seen.texts[name] = len(texts), sum(length > encoder.room for length in lengths[id(tokenizer)])
        return seen

    def _look_at(self, record: Record) -> _Look:
        try:
            return self._decode(record)
        except (ConnectionError, TimeoutError) as error:
            raise ResourceError(f"the storage of sample {record.key} cannot be reached ({error}).") from error
        except (MissingFileError, FileNotFoundError) as error:
            return _Look(fault=("missing_file", str(error)))
        except (DataError, OSError) as error:
            return _Look(fault=("undecodable", str(error)))

    def _decode(self, record: Record) -> _Look:
        activity.enter("read")
        opened: Any = open_pixels(record)
        height, width = opened.size
        if isinstance(opened, Clip) and not isinstance(record.video, list | tuple):
            opened = opened.choose(spread_indices(len(opened.span), _FRAMES_DECODED))
        activity.enter("decode")
        pixels, scale_x, scale_y = opened.decode(min(1.0, DECODE_SIDE / min(height, width)))
        geometry = Geometry((height, width), opened.orientation)
        if not self.signatures:
            return _Look(geometry)
        if pixels.ndim == 4:  # a clip looks like its first, middle and last frames, one below the other
            pixels = pixels[spread_indices(len(pixels), 3)].reshape(-1, *pixels.shape[2:])
            return _Look(geometry, signature_of(pixels, *pixels.shape[:2]))
        return _Look(geometry, signature_of(pixels, height * scale_y, width * scale_x))
