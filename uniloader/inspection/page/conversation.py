"""One conversation as the model gets it: its tokens turn by turn, with each image in the place of its own."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from uniloader.inspection.page.images import figure, tensor_frames
from uniloader.inspection.page.markup import Html, notices, tag
from uniloader.inspection.page.transcript import Medium, Transcriber, Word
from uniloader.inspection.rebuild import Place
from uniloader.processing.conversation import Conversation
from uniloader.structures import IGNORE_LABEL, Batch
from uniloader.transforms.normalize import Normalize

_MOST_RUNS_UNFOLDED = 5


@dataclass
class ConversationView:
    """Shows the samples of one batch.

    Args:
        places: Of each sample.
        limit_name: The option that cuts a long one.
        normalize: How the processor normalises pixels, if that is known.
    """

    batch: Batch
    places: Sequence[Place]
    limit_name: str
    transcriber: Transcriber
    normalize: Normalize | None

    def html(
        self, sample: int, conversation: Conversation, original: Callable[[Medium], Html | None]
    ) -> list[Html | None]:
        """Return a sample's counts and turns. `original` gives what is to stand beside an image or video."""
        ids, trained = self._tokens(self.places[sample])
        whole = int(self.batch["whole_lengths"][sample]) if "whole_lengths" in self.batch else len(ids)
        media = self.transcriber.media(conversation, ids, whole > len(ids))
        words = [*self.transcriber.words(ids, trained)]
        places = [0, *itertools.accumulate(len(word.ids) for word in words)]
        owners = {place: m for m in media if m.span for place in range(m.span.start, m.span.stop)}
        edges = sorted({0, *self.transcriber.turn_starts(words), len(words)})
        turns = []
        for first, stop in itertools.pairwise(edges):
            parts: list[Any] = []
            for medium, run in itertools.groupby(range(first, stop), lambda n: owners.get(places[n])):
                own = [words[number] for number in run]
                parts.append(self._medium(medium, own, original(medium)) if medium else [*_spans(own)])
            turns.append(tag("div", parts, class_="turn"))
        unplaced = [self._medium(m, [], original(m)) for m in media if not (m.span or m.is_cut_off)]
        summary = tag("span", f"{sum(trained):,} trained", class_="target") if any(trained) else "the prompt"
        return [
            tag("p", f"{len(ids):,} tokens, ", summary, class_="counts"),
            *unplaced,
            tag("div", turns, class_="turns"),
            _cut(self.limit_name, len(ids), whole, media) if whole > len(ids) else None,
        ]

    def _tokens(self, place: Place) -> tuple[list[int], list[bool]]:
        """A sample's ids without padding, and whether each is trained."""
        inputs, (row, span) = self.batch["inputs"], place
        ids = inputs["input_ids"][row]
        is_real = span or (inputs["attention_mask"][row] > 0 if "attention_mask" in inputs else slice(None))
        labels = inputs["labels"][row] if "labels" in inputs else torch.full_like(ids, IGNORE_LABEL)
        return ids[is_real].tolist(), (labels[is_real] != IGNORE_LABEL).tolist()

    def _medium(self, medium: Medium, words: Sequence[Word], original: Html | None) -> Html:
        caption, frames = "for the processor", medium.pixels
        facts = [f"{len(words):,} token{'s' * (len(words) != 1)}" if words else "its tokens were not found"]
        if medium.kind == "video":
            facts.append(f"{len(frames)} frames{' as images' * medium.as_images}")
        elif isinstance(medium.processed, torch.Tensor) and medium.processed.ndim > 3:
            tiles = tensor_frames(medium.processed, self.normalize)
            if tiles is not None and len(tiles) == 1:
                caption, frames = "pixel_values", tiles
            elif tiles is not None:
                facts.append(f"{len(tiles)} tiles of {tiles.shape[2]}×{tiles.shape[1]}")
        spans = [*_counted(words)]
        tokens = tag(
            "details",
            tag("summary", tag("b", _name(medium)), f": {', '.join(facts)}"),
            spans,
            open="" if len(spans) <= _MOST_RUNS_UNFOLDED else None,
        )
        return tag(
            "div", tag("div", original, figure(caption, frames)), tokens, class_=f"medium {medium.kind}"
        )


def _cut(limit_name: str, length: int, whole: int, media: Sequence[Medium]) -> Html:
    lost = ", ".join(_name(medium) for medium in media if medium.is_cut_off)
    text = f"Cut here by {limit_name}, at {length:,} of {whole:,} tokens."
    return notices([f"{text} The model does not get {lost}." if lost else text])


def _name(medium: Medium) -> str:
    return f"{medium.kind} {medium.number + 1}"


def _counted(words: Sequence[Word]) -> Iterator[Html]:
    """A span for each run of equal words."""
    for word, run in itertools.groupby(words):
        count = len([*run])
        yield tag("span", _span(word), f"×{count:,}" if count > 1 else None)


def _spans(words: Sequence[Word]) -> Iterator[Html]:
    for is_special, run in itertools.groupby(words, lambda word: word.is_special):
        own = [*run]
        yield from _counted(own) if is_special else map(_span, own)


def _span(word: Word) -> Html:
    title = f"id {' '.join(map(str, word.ids))}{', to be predicted' * word.is_trained}"
    kinds = " ".join(["special"] * word.is_special + ["target"] * word.is_trained)
    return tag("span", word.text.replace("\n", "↵\n"), title=title, class_=kinds or None)
