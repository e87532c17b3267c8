"""Measuring records in a worker, by the stages of training, but on blank pixels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from uniloader.io.images.decoding import image_size
from uniloader.io.images.pixels import blank
from uniloader.io.video.clip import Clip
from uniloader.loader.pipeline.drawing import transform_may_draw
from uniloader.loader.pipeline.pipeline import Pipeline
from uniloader.loader.pipeline.plan import Plan
from uniloader.loader.pipeline.read import Read, reading
from uniloader.loader.pipeline.render import Render
from uniloader.loader.pipeline.stage import Item, Stage, images_in
from uniloader.loader.workers.request import Fault, Request, Skip
from uniloader.structures import Dataset, Record, Sample, Tokenizer, Transform
from uniloader.structures.messages import said_in
from uniloader.structures.traits import DatasetTraits
from uniloader.text.encoding import characters_for
from uniloader.transforms.canvas import Geometric, needs_pixels, split_at_pixels
from uniloader.transforms.extremes import extreme_chains
from uniloader.transforms.text import TextTransform
from uniloader.transforms.torchvision_family import TorchvisionTransform
from uniloader.utils import activity
from uniloader.utils.keyed import hash_key

DRAWS = 8
"""How often a record is measured if code other than ours changes its length at random."""

_ANY_SIZE = 64, 64
_LONGEST_TEXT = 8192  # tokens; what is longer is alike, for a sampler


class Length(NamedTuple):
    """The most `tokens` and `images` that a record gives, or zeros and its `fault`."""

    tokens: int
    images: int
    fault: Fault | None = None


@dataclass(frozen=True)
class MeasureRequest(Request[list[Length]]):
    """Asks a `Measurer` for the records at `indices`, each the longest of so many `draws`."""

    draws: int
    indices: Sequence[int]

    def run(self, handler: "Measurer", skip: Skip) -> list[Length]:
        items = handler.read([Item(index, hash_key(index, 0), skip.get(index)) for index in self.indices])
        return [handler.longest(item, self.draws, skip) for item in items]


class Measurer:
    """Measures the records of one `dataset` of a task, which trains with this `pipeline` and `chain`.

    A task that does not count its own tokens gets those of its texts, by the `tokenizer`.
    """

    def __init__(
        self, pipeline: Pipeline, chain: Sequence[Transform], dataset: Dataset, tokenizer: Tokenizer
    ) -> None:
        task, name = pipeline.read.task, pipeline.read.task_name
        if task.count_tokens is None:
            chain = [transform for transform in chain if isinstance(transform, TextTransform)]
        self._task, self._plan, self._chain = task, pipeline.plan, chain
        self.read = replace(pipeline.read, dataset=DatasetTraits.of(dataset))
        self.may_draw = self.read.may_draw or any(needs_pixels(t) or transform_may_draw(t) for t in chain)
        self._opens_media = task.uses_pixels and task.count_tokens is not None
        self._count = _Count(name, task.count_tokens or functools.partial(_tokens_of_texts, tokenizer))

    def longest(self, item: Item, draws: int, skip: Skip) -> Length:
        """Measure an item that has been read: with each of its captions, and each choice of a transform."""
        lengths, record = [], None
        needs_captions = "captions" in self._task.requires and item.fault is None
        for draw in range(max(draws, len(item.record.captions) if needs_captions else 0)):
            key = hash_key(item.index, draw)
            if draw and self.read.may_draw:
                item, record = self.read([Item(item.index, key, skip.get(item.index))])[0], None
            if record is None:
                if _Blank(self.read.task_name, self._blanked)([item])[0].fault is not None:
                    return Length(0, 0, item.fault)
                record = item.record
            turn = draw % max(1, len(record.captions))
            own = (
                replace(record, captions=[*record.captions[turn:], *record.captions[:turn]])
                if turn
                else record
            )
            for plan, render in self._ways_for(record):
                tried = plan([Item(item.index, key, record=own, as_lists=item.as_lists)])
                for media in tried[0].media:
                    if (source := media.canvas.source) is not None:
                        frames = [len(source.chosen)] if isinstance(source, Clip) else []
                        media.canvas.replace(blank(*frames, *media.canvas.size))
                lengths.append(self._count(render(tried))[0].encoded or Length(0, 0, tried[0].fault))
        sound = [length for length in lengths if length.fault is None]
        return Length(max(n.tokens for n in sound), max(n.images for n in sound)) if sound else lengths[0]

    def _blanked(self, record: Record) -> Record:
        """The record with blanks of the same sizes for its images. Only their headers are read."""

        def blanked(image: Any) -> Any:
            is_read = self._sizes_matter or record.boxes is not None
            return blank(*(reading(image_size, image) if is_read else _ANY_SIZE))

        if not self._opens_media or (record.image is None and not (record.has_lists and record.images)):
            return record
        if record.image is not None:
            return replace(record, image=blanked(record.image))
        return replace(record, images=[*map(blanked, record.images or ())])

    def _ways_for(self, record: Record) -> list[tuple[Plan, Render]]:
        has_video = record.video is not None or (record.has_lists and record.videos)
        is_pictured = self._opens_media and (record.image is not None or (record.has_lists and record.images))
        return self._ways[bool(has_video or (is_pictured and self._sizes_matter))]

    @functools.cached_property
    def _sizes_matter(self) -> bool:
        """A user's transform may look at the image, whatever the task does."""
        steps = (step for chain in extreme_chains(self._chain) for step in chain)
        are_known = all(_is_of_pictures(step) or isinstance(step, TextTransform) for step in steps)
        return not are_known or self._task.sizes_matter is None or self._task.sizes_matter()

    @functools.cached_property
    def _ways(self) -> dict[bool, list[tuple[Plan, Render]]]:
        """The stages for each extreme of the chain, by whether the sizes of a record's media matter."""
        task = self._task if self._opens_media else replace(self._task, uses_pixels=False)
        read = Read(self.read.task_name, self.read.dataset, task)

        def stages(chain: Sequence[Transform]) -> tuple[Plan, Render]:
            planned, rest = split_at_pixels(chain)
            changes: dict[str, Any] = {"transforms": planned, "chain_goes_on": bool(rest), "cache": None}
            # Not `training`, so that it takes the first caption.
            return replace(self._plan, read=read, training=False, **changes), Render(
                read.task_name, task, rest
            )

        whole = extreme_chains(self._chain)
        of_text = {
            (*map(id, kept),): kept for kept in ([t for t in c if not _is_of_pictures(t)] for c in whole)
        }
        return {True: [*map(stages, whole)], False: [*map(stages, of_text.values())]}


@dataclass
class _Blank(Stage):
    blanked: Any

    def apply(self, item: Item) -> None:
        item.record = self.blanked(item.record)


@dataclass
class _Count(Stage):
    count_tokens: Any

    def apply(self, item: Item) -> None:
        activity.enter("encode")
        item.encoded = Length(max(1, self.count_tokens(item.sample, item.rng)), images_in(item.sample))


def _is_of_pictures(transform: Transform) -> bool:
    return isinstance(transform, Geometric | TorchvisionTransform)


def _tokens_of_texts(tokenizer: Tokenizer, sample: Sample, rng: Any) -> int:
    record = sample.record
    texts = sample.text, record.question, max(record.choices or [""], key=len), *said_in(sample.messages)
    return sum(len(tokenizer.tokenize(text[: characters_for(_LONGEST_TEXT)])[0]) for text in texts if text)
