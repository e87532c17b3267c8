"""Opening a config's datasets, and reading their records in the worker pool to see what is wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from uniloader.config.tasks import task_configs
from uniloader.datasets.base import spread_indices
from uniloader.engine.startup import all_test_sets
from uniloader.inspection.check import annotations
from uniloader.inspection.check.annotations import Geometry
from uniloader.inspection.check.report import Finding
from uniloader.inspection.check.similarity import DECODE_SIDE, Signature, signature_of
from uniloader.io.images.media import first_location, location_of, media_of, read_ahead
from uniloader.io.storage.errors import MissingFileError
from uniloader.io.video.clip import Clip
from uniloader.loader.pipeline.collate import media_group
from uniloader.loader.pipeline.plan import open_pixels
from uniloader.loader.pipeline.read import LIST_FIELDS, Read, missing_fields, surplus_media
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.workers.chunks import in_chunks
from uniloader.loader.workers.pool import PoolOptions, WorkerPool
from uniloader.loader.workers.request import Fault, Request, Skip
from uniloader.structures import Dataset
from uniloader.structures.record import Record, split_media
from uniloader.structures.traits import DatasetTraits, TaskTraits, TokenizerTraits
from uniloader.text.encoding import TextEncoder, characters_for
from uniloader.utils import activity
from uniloader.utils.errors import DataError, ResourceError, WrongPathError
from uniloader.utils.notes import Note

_FRAMES_DECODED = 8


@dataclass(eq=False)
class Source:
    """A dataset of the config at one stage, with the names that it goes by and the tasks that read it."""

    dataset: Dataset
    stage: str
    names: list[str] = field(default_factory=list)
    tasks: dict[str, TaskTraits] = field(default_factory=dict)
    splits: dict[str, str | None] = field(default_factory=dict)
    """By task, a test set that has this dataset, or None in training."""
    readers: list[tuple[str, int]] = field(default_factory=list)
    """Each task that lists the dataset, as often as it does, with the dataset's number among its parts."""
    notes: list[Note] = field(default_factory=list)
    """Those of its reader, and of the datasets that are listed with it."""

    @property
    def name(self) -> str:
        """The first of its names."""
        return self.names[0]

    def finding(self, kind: str, message: str, **fields: Any) -> Finding:
        """A finding about this dataset, by default for all its tasks."""
        return Finding(kind=kind, message=message, dataset=self.name, **{"tasks": list(self.tasks), **fields})

    def unread(self, fault: Fault) -> Finding:
        """The finding for a record that failed."""
        return self.finding("crash" if fault.blamed else "unreadable_record", fault.error, key=fault.key)


def open_sources(run: RunSetup) -> tuple[list[Source], list[Finding]]:
    """Open the test sets and then the training data. Return them, and a finding for each that fails."""
    training = [(name, None) for name, task in task_configs(run.cfg).items() if task.TRAIN]
    sources: dict[Any, Source] = {}
    findings = []
    for name, split in [*all_test_sets(run.cfg), *training]:
        setup = run.task(name, split)
        try:
            parts, task = setup.parts, setup.traits
        except WrongPathError:  # a mistake in the config, not a finding
            raise
        except DataError as error:
            findings.append(Finding(kind="bad_annotations", message=str(error), tasks=[name]))
            continue
        if task.takes_lists and LIST_FIELDS.intersection(task.requires) and setup.probe.has_lists:
            task = replace(task, requires=[name for name in task.requires if name not in LIST_FIELDS])
        for number, part in enumerate(parts):
            identity = setup.stage, part.spec, len(part.dataset)
            source = sources.setdefault(identity, Source(part.dataset, setup.stage, notes=setup.notes))
            source.names = list(dict.fromkeys([*source.names, part.name]))
            source.tasks[name], source.splits[name] = task, split
            source.readers.append((name, number))
    return list(sources.values()), findings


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
    texts: dict[str, tuple[int, int, int, int]] = field(default_factory=dict)
    """By task: how many texts it has, and how many of them are cut; how many tokens, and how many unknown."""
    others: list["Seen"] = field(default_factory=list)
    """The same for each of the record's images and videos after the first."""

    @property
    def place(self) -> dict[str, Any]:
        """The fields of a `Finding` that name this record."""
        return {"key": self.key, "file": self.file, "source": self.source}


class _Look(NamedTuple):
    geometry: Geometry | None = None
    signature: Signature | None = None
    fault: tuple[str, str] | None = None


def scan(
    options: PoolOptions, wanted: Mapping[Source, Sequence[int]], signatures: bool = False
) -> Iterator[tuple[Source, list[Seen]]]:
    """Examine the `wanted` records of each source, and yield what was seen, in order and in chunks."""
    stages = {
        f"{number} ({source.name})": Examine(source.name, source, signatures)
        for number, source in enumerate(wanted)
        if len(wanted[source])
    }
    with WorkerPool(options, stages) as pool:
        for name, stage in stages.items():
            source = stage.source
            for chunk in in_chunks(pool, partial(ExamineRequest, name), wanted[source], source.name):
                yield source, chunk


def text_encoders(source: Source) -> dict[str, TextEncoder]:
    """The encoder of each of the source's tasks that has one."""
    return {name: task.text for name, task in source.tasks.items() if isinstance(task.text, TextEncoder)}


@dataclass(frozen=True)
class ExamineRequest(Request[list[Seen]]):
    """Asks an `Examine` stage about the records at `indices`."""

    indices: Sequence[int]

    def run(self, handler: "Examine", skip: Skip) -> list[Seen]:
        items = handler(handler.read.at(self.indices, skip))
        return [item.encoded if item.fault is None else handler.unread(item.fault) for item in items]


@dataclass
class Examine(Stage):
    """A stage that looks for faults in each record, and leaves a `Seen` in the item's `encoded`.

    It follows `Read`, in place of the other stages. With `signatures` it also computes each image's, and so
    decodes even the images that no task needs.
    """

    source: Source
    signatures: bool

    def __post_init__(self) -> None:
        self.read = Read(self.task_name, DatasetTraits.of(self.source.dataset), TaskTraits(None))
        self._needs_pixels = any(task.uses_pixels for task in self.source.tasks.values())
        self._decodes = self.signatures or self._needs_pixels
        self._looks: dict[Any, _Look] = {}

    def __call__(self, items: list[Item]) -> list[Item]:
        self._looks.clear()  # kept for one list, as neighbours often share an image
        records = [item.record for item in items if item.fault is None and self._decodes]
        with read_ahead([single.image for record in records for single in split_media(record)]):
            return super().__call__(items)

    def unread(self, fault: Fault) -> Seen:
        """What is known of a record that failed."""
        return Seen(fault.dataset_index, fault.key, findings=[self.source.unread(fault)])

    def apply(self, item: Item) -> None:
        record, singles = item.record, split_media(item.record)
        (seen, look), *others = [self._see(item.index, single) for single in singles or [record]]
        seen.others = [other for other, _ in others]
        for finding in (finding for other in seen.others for finding in other.findings):
            seen.findings += [] if finding in seen.findings else [finding]  # a file may be listed twice
        item.encoded = seen

        def note(kind: str, message: str, **fields: Any) -> None:
            seen.findings.append(self.source.finding(kind, message, **seen.place, **fields))

        metadata = self.read.metadata(item.index)
        faults = [*annotations.geometry_faults(record, metadata, look.geometry)] if look.geometry else []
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
        for name, task in self.source.tasks.items():
            if problem := surplus_media(record, task):
                note("several_images", problem, tasks=[name])
        texts = [caption for caption in record.captions if isinstance(caption, str)]
        tokenized: dict[int, list[list[int]]] = {}
        encoders = text_encoders(self.source)
        most = characters_for(max((encoder.room for encoder in encoders.values()), default=0))
        for name, encoder in encoders.items():
            tokenizer = encoder.tokenizer
            if id(tokenizer) not in tokenized:
                tokenized[id(tokenizer)] = [tokenizer.tokenize(text[:most])[0] for text in texts]
            rows, unknown = tokenized[id(tokenizer)], TokenizerTraits.of(tokenizer).unk_id
            truncated = sum(len(ids) > encoder.room for ids in rows)
            unknowns = 0 if unknown is None else sum(list(ids).count(unknown) for ids in rows)
            seen.texts[name] = len(texts), truncated, sum(map(len, rows)), unknowns

    def _see(self, index: int, record: Record) -> tuple[Seen, _Look]:
        """Of a record with at most one image or video."""
        source = None if record.source is None else str(record.source)
        has_media = media_of(record) is not None
        look = self._look_at(record) if has_media and self._decodes else _Look()
        seen = Seen(index, record.key, first_location(record), source, has_media, media_group(record))
        seen.signature = look.signature
        if look.fault and self._needs_pixels:
            seen.findings.append(self.source.finding(*look.fault, **seen.place))
        return seen, look

    def _look_at(self, record: Record) -> _Look:
        if record.image is None or (file := location_of(record.image)) is None:
            return self._try_to_decode(record)
        if (same := (file, record.media_id, record.start, record.end)) not in self._looks:
            self._looks[same] = self._try_to_decode(record)
        return self._looks[same]

    def _try_to_decode(self, record: Record) -> _Look:
        try:
            return self._decode(record)
        except (ConnectionError, TimeoutError) as error:
            raise ResourceError(f"its storage cannot be reached ({error}).") from error
        except (MissingFileError, FileNotFoundError) as error:
            return _Look(fault=("missing_file", str(error)))
        except (DataError, OSError) as error:
            return _Look(fault=("undecodable", str(error)))

    def _decode(self, record: Record) -> _Look:
        activity.enter("read")
        opened: Any = open_pixels(record)
        if opened.is_animated and (record.start, record.end) != (None, None):
            opened = open_pixels(replace(record, image=None, video=record.image))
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
