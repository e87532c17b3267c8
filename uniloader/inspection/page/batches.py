"""A batch as a card for each sample. Keys that have no view of their own are shown by value or shape."""

import itertools
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from uniloader.inspection.conversations import Turns
from uniloader.inspection.page.conversation import ConversationView
from uniloader.inspection.page.images import Regions, figure, stored_frames, tensor_frames
from uniloader.inspection.page.markup import Html, colour, notices, tag
from uniloader.inspection.page.rows import rows_view
from uniloader.inspection.page.transcript import Medium, Transcriber
from uniloader.inspection.rebuild import Rebuilt
from uniloader.loader.pipeline.stage import Media
from uniloader.loader.run_setup import TaskSetup
from uniloader.processing.fast.unfinished import finished
from uniloader.structures import IGNORE_LABEL, Batch, Metadata, Sample, Tokenizer
from uniloader.structures.traits import TokenizerTraits
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import DataError

_COUNTED_BY = {"images": "image_counts", "videos": "video_counts", "frame_mask": "video_counts"}
_LOADERS_KEYS = {"keys", "group_ids", "image_sizes", "original_sizes", "video_sizes", *_COUNTED_BY.values()}
_TEXT_KEYS = {"input_ids", "attention_mask", "labels"}
_REGION_KEYS = {"boxes", "labels", "relations", "predicate_matrix"}
_SPELT_OUT, _LONGEST_RUN = 12, 8

_short = reprlib.Repr()
_short.maxstring, _short.maxother, _short.maxlist = 200, 80, _SPELT_OUT


def batch_view(rebuilt: Rebuilt, heading: str, limit: int | None = None) -> Html:
    """Return a batch's keys and faults, and up to `limit` of its packed rows and of its samples' cards."""
    batch, count, pack = rebuilt.batch, len(rebuilt.items), rebuilt.setup.pack
    card: Callable[[Rebuilt, int], _Card] = _Card if rebuilt.setup.traits.stacks_images else _InputsCard
    if turns := Turns.of_task(rebuilt.setup):
        processor, cut_by = rebuilt.setup.processor, _limit_name(rebuilt.setup)
        view = ConversationView(batch, rebuilt.places, cut_by, Transcriber(processor), processor.normalize)
        card = partial(_ChatCard, turns, view)
    cards = [card(rebuilt, row).html() for row in range(min(count, limit or count))]
    keys = [tag("span", tag("b", ".".join(path)), " ", _shape(value)) for path, value in _entries(batch)]
    is_wide = turns or "targets" in batch or any(getattr(value, "ndim", 0) > 4 for value in batch.values())
    return tag(
        "div",
        tag("h3", heading, tag("small", f"{len(cards)} of {count} samples")),
        tag("div", keys, class_="chips"),
        notices(dict.fromkeys(f"Left out: {fault.error}" for fault in rebuilt.faults)),
        rows_view(rebuilt, pack.max_tokens, limit) if pack else None,
        tag("div", cards, class_="cards wide" if is_wide else "cards"),
    )


def _limit_name(setup: TaskSetup) -> str:
    """The option that cuts a long conversation first."""
    own = getattr(setup.task, "max_length", None)
    return "PACK.MAX_TOKENS" if setup.pack and (not own or setup.pack.max_tokens < own) else "MAX_LENGTH"


def _entries(batch: Batch) -> Iterator[tuple[list[str], Any]]:
    """Each value with the keys that lead to it. Those of `inputs` are given one by one."""
    for name, value in batch.items():
        if name == "inputs" and isinstance(value, Mapping):
            yield from (([name, str(inner)], item) for inner, item in value.items())
        else:
            yield [str(name)], value


class _Card:
    """The view of one sample, made from its part of each of the batch's values."""

    def __init__(self, rebuilt: Rebuilt, row: int) -> None:
        self._rebuilt, self._row, self._setup = rebuilt, row, rebuilt.setup
        self._sample = rebuilt.items[row].sample
        self._values: dict[str, Any] = {}
        self._find_values()

    def _find_values(self) -> None:
        batch, count, row = self._rebuilt.batch, len(self._rebuilt.items), self._row
        # Where a sample has several texts or questions, such a key gives each one's sample.
        index_key = next((name for name in batch if str(name).endswith("_to_image")), None)
        owners = batch[index_key] if index_key else range(count)
        self._text_rows = [number for number, owner in enumerate(owners) if owner == row]
        ids: Any = batch.get("input_ids")
        self._has_tokens = isinstance(ids, torch.Tensor) and ids.ndim > 1 and len(ids) == len(owners)
        for name, value in batch.items():
            is_text = self._has_tokens and name in _TEXT_KEYS and getattr(value, "shape", None) == ids.shape
            if name in _LOADERS_KEYS or name == index_key or is_text:
                continue
            counts = batch.get(_COUNTED_BY.get(name, ""))
            if counts is not None and _length(value) == counts.sum():
                own = value.split(counts.tolist())[row] if isinstance(value, torch.Tensor) else ()
                self._values.update({f"{name}[{number}]": one for number, one in enumerate(own)})
            elif _length(value) == count:
                self._values[name] = value[row]
            elif _length(value) == len(owners):
                self._values[name] = [value[number] for number in self._text_rows]

    def html(self) -> Html:
        """Return the card. Each part of it takes the values that it shows, and the rest are listed."""
        sample = self._sample
        regions = self._take_regions()
        originals = map(self._original, self._rebuilt.items[self._row].media)
        pairs = itertools.zip_longest(originals, self._take_images(regions))  # each beside its result
        images = [image for pair in pairs for image in pair]
        return tag(
            "article",
            tag("div", images, class_="images") if any(images) else None,
            self._substitute(),
            _texts(sample),
            self._tokens(),
            _relation_list(regions) if regions.relations else None,
            _facts({name: _brief(value) for name, value in self._values.items()}),
            self._origin(),
        )

    def _substitute(self) -> Html | None:
        is_substitute = self._rebuilt.substitutes[self._row]
        return notices(["A substitute for a record that failed."]) if is_substitute else None

    def _tokens(self) -> list[Html]:
        batch = self._rebuilt.batch
        return _token_rows(batch, self._text_rows, self._setup.tokenizer) if self._has_tokens else []

    def _take_regions(self) -> Regions:
        sample, target = self._sample, self._values.get("targets")
        if isinstance(target, Mapping) and "boxes" in target and np.shape(target["boxes"])[1:] == (4,):
            del self._values["targets"]
            self._values.update({name: value for name, value in target.items() if name not in _REGION_KEYS})
        else:
            target = {"boxes": sample.boxes, "labels": sample.labels}
        is_as_sampled = sample.box_ids is not None and _length(target["boxes"]) == len(sample.box_ids)
        return _regions(target, sample.metadata, sample.referent, sample.box_ids if is_as_sampled else None)

    def _original(self, media: Media) -> Html | None:
        sample = media.sample
        if sample.original_size is None:
            return None
        try:
            with self._setup.run.storage.in_use():
                frames = stored_frames(media, self._setup.run.decoding)
        except (DataError, OSError) as error:
            return notices([f"The original cannot be read again: {error}"])
        target = {"boxes": sample.original_boxes, "labels": sample.record.labels}
        regions = _regions(target, sample.metadata, sample.record.referent)
        height, width = sample.original_size
        window = None if sample.window == (0, 0, width, height) else sample.window
        return figure("original", frames, (height, width), regions, window)

    def _take_images(self, regions: Regions) -> Iterator[Html]:
        normalize = next((t for t in self._setup.transforms if isinstance(t, Normalize)), None)
        for name, value in list(self._values.items()):
            if not isinstance(value, torch.Tensor):
                continue
            is_normalized = str(name).partition("[")[0] in ("images", "videos")
            if (frames := tensor_frames(value, normalize if is_normalized else None)) is not None:
                del self._values[name]
                yield figure(name, frames, regions=regions if name in ("images", "images[0]") else None)

    def _origin(self) -> Html:
        facts = self._rebuilt.provenance(self._row)
        views = (
            f"({', '.join(f'{edge:.0f}' for edge in view['window'])}) → {view['size'][1]}×{view['size'][0]}"
            + (", flipped" if view["flipped"] else "")
            for view in facts["views"]
        )
        files = (media["media"] for media in (facts, *facts.get("more_media", ())))
        details = {
            "source": facts["source"],
            "media": "\n".join(filter(None, files)) or None,
            "index": facts["index"],
            "views": "\n".join(views) or None,
            "frames": facts["frames"] and ", ".join(map(str, facts["frames"])),
        }
        file = (facts["source"] or facts["media"] or "").rpartition("/")[2]
        place = facts.get("span") and f" · row {facts['row']}, from token {facts['span'][0]:,}"
        return tag("details", tag("summary", tag("b", facts["key"]), " ", file, place), _facts(details))


class _InputsCard(_Card):
    """For a task with a processor, whose tensors need not have a row per sample. It shows a batch of one."""

    def _find_values(self) -> None:
        alone = self._setup.task.collate([self._rebuilt.items[self._row].encoded])
        if isinstance(alone.get("inputs"), dict):
            alone["inputs"] = finished(alone["inputs"])
        self._values = {path[-1]: value for path, value in _entries(alone) if path != ["text_to_image"]}
        labels = self._values.get("labels")
        self._text: Batch = {}
        if "input_ids" in self._values:
            shape = self._values["input_ids"].shape
            names = [name for name in _TEXT_KEYS if getattr(self._values.get(name), "shape", None) == shape]
            self._text = {name: self._values.pop(name) for name in names}
        elif getattr(labels, "ndim", 0) > 1:  # those of a decoder
            self._text = {"input_ids": self._values.pop("labels"), "labels": labels}

    def _tokens(self) -> list[Html]:
        if not self._text:
            return []
        return _token_rows(self._text, [*range(len(self._text["input_ids"]))], self._setup.tokenizer)

    def _take_images(self, regions: Regions) -> Iterator[Html]:
        pixels, normalize = self._values.get("pixel_values"), self._setup.processor.normalize
        is_whole = isinstance(pixels, torch.Tensor) and pixels.ndim > 3
        if is_whole and (frames := tensor_frames(self._values["pixel_values"], normalize)) is not None:
            del self._values["pixel_values"]
            yield figure("pixel_values", frames)
        elif self._sample.image is not None:  # it has been cut into patches
            yield figure("for the processor", self._sample.image[None], regions=regions)


class _ChatCard(_InputsCard):
    """For a task that gives a chat model conversations."""

    def __init__(self, turns: Turns, view: ConversationView, rebuilt: Rebuilt, row: int) -> None:
        super().__init__(rebuilt, row)
        self._turns, self._view = turns, view

    def html(self) -> Html:
        values = {
            name: value[0] if name in self._rebuilt.batch and _length(value) == 1 else value
            for name, value in self._values.items()
            if name != "whole_lengths"
        }
        return tag(
            "article",
            self._substitute(),
            self._view.html(self._row, self._turns(self._sample), self._uncropped),
            _facts({name: _brief(value) for name, value in values.items() if _length(value) != 0}),
            self._origin(),
        )

    def _uncropped(self, medium: Medium) -> Html | None:
        """The original, if the transforms have cropped or flipped it."""
        axes = 3 if medium.kind == "image" else 4
        media = [m for m in self._rebuilt.items[self._row].media if np.ndim(m.sample.image) == axes]
        if medium.number >= len(media):  # a user's transform has added it
            return None
        height, width = (sample := media[medium.number].sample).original_size or (0, 0)
        return None if sample.window == (0, 0, width, height) else self._original(media[medium.number])


def _texts(sample: Sample) -> list[Html | None]:
    record = sample.record
    parts = [tag("p", text, class_="text") for text in (record.question, sample.text) if text]
    if record.choices:
        choices = [tag("b", c, " ✓") if n == record.answer else c for n, c in enumerate(record.choices)]
        return [*parts, tag("ol", [tag("li", choice) for choice in choices], start=0)]
    if record.answers is not None:
        return [*parts, _facts({"answers": ", ".join(map(str, record.answers))})]
    return [*parts, _facts({"answer": None if record.answer == sample.text else record.answer})]


def _token_rows(batch: Batch, rows: list[int], tokenizer: Tokenizer) -> list[Html]:
    """The texts in these rows of `input_ids`, without their padding. A row may hold several."""
    ids = batch["input_ids"]

    def lined_up(name: str, default: int) -> list[list[int]]:
        value = batch.get(name)
        if not isinstance(value, torch.Tensor) or value.shape != ids.shape:
            value = torch.full_like(ids, default)
        return value[rows].flatten(0, -2).tolist()

    texts = lined_up("input_ids", 0), lined_up("labels", IGNORE_LABEL), lined_up("attention_mask", 1)
    real = (
        [(token, label) for token, label, is_real in zip(*text, strict=True) if is_real]
        for text in zip(*texts, strict=True)
    )
    return [tag("div", [*_chips(tokenizer, tokens)], class_="chips") for tokens in real if tokens]


def _chips(tokenizer: Tokenizer, tokens: list[tuple[int, int]]) -> Iterator[Html]:
    """A chip for each (token, label), but one for a long run, as of the tokens that stand for an image."""
    for pair, run in itertools.groupby(tokens):
        count, chip = len([*run]), _chip(tokenizer, *pair)
        yield from (
            [chip] * count if count <= _LONGEST_RUN else [chip, tag("span", f"×{count}", class_="special")]
        )


def _chip(tokenizer: Tokenizer, token: int, label: int) -> Html:
    word, title = _word(tokenizer, token), f"id {token}"
    if label == IGNORE_LABEL:
        return tag("span", word, title=title, class_="special" if token in tokenizer.special_ids else None)
    if label == token:
        return tag("span", word, title=f"{title}, to be predicted", class_="target")
    replaced = word, " → ", tag("b", _word(tokenizer, label))
    return tag("span", replaced, title=f"{title}, with the label {label}", class_="target replaced")


def _word(tokenizer: Tokenizer, token: int) -> str:
    roles: dict[str, Sequence[int | None]] = {
        "[mask]": [tokenizer.mask_id],
        "[start]": tokenizer.prefix_ids,
        "[end]": tokenizer.suffix_ids,
        "[unknown]": [TokenizerTraits.of(tokenizer).unk_id],
    }
    if role := next((name for name, ids in roles.items() if token in ids), None):
        return role
    spelling = TokenizerTraits.of(tokenizer).spell_token
    word = 0 <= token < tokenizer.vocab_size and (tokenizer.decode([token]) or (spelling and spelling(token)))
    return word or f"[{token}]"


def _regions(target: Mapping[str, Any], metadata: Metadata, referent: int | None, ids: Any = None) -> Regions:
    """The regions to draw. `ids`, the boxes' rows in the record, keep numbers and colours after a crop."""
    boxes, labels, relations = (_as_list(target.get(name)) for name in ("boxes", "labels", "relations"))
    numbers = list(range(len(boxes))) if ids is None else [int(number) for number in ids]
    names = [_name(metadata.class_names, label) for label in labels] if len(labels) == len(boxes) else []
    triples = [
        (row[0], row[1], _name(metadata.predicate_names, row[2]))
        for row in relations
        if np.shape(row) == (3,) and all(isinstance(end, int) and 0 <= end < len(boxes) for end in row[:2])
    ]
    texts = [f"{number} {names[row]}" if names else str(number) for row, number in enumerate(numbers)]
    return Regions(boxes, texts, triples, referent, numbers)


def _as_list(array: Any) -> list[Any]:
    return [] if array is None else np.atleast_1d(np.asarray(array)).tolist()


def _name(names: Sequence[str], number: Any) -> str:
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else f"#{number}"


def _relation_list(regions: Regions) -> Html:
    def box(row: int) -> Html:
        return tag("b", regions.labels[row], class_=colour(regions.colours[row]))

    return tag("ul", [tag("li", box(s), f" {predicate} ", box(o)) for s, o, predicate in regions.relations])


def _facts(facts: Mapping[str, Any]) -> Html | None:
    rows = [(tag("dt", name), tag("dd", value)) for name, value in facts.items() if value is not None]
    return tag("dl", rows) if rows else None


def _length(value: Any) -> int | None:
    has_rows = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    return len(value) if has_rows or isinstance(value, list | tuple) else None


def _shape(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{'×'.join(map(str, value.shape))} {str(value.dtype).removeprefix('torch.')}"
    return type(value).__name__ + ("" if _length(value) is None else f" of {len(value)}")


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _shape(value) if not 0 < np.prod(value.shape) <= _SPELT_OUT else _brief(value.tolist())
    if isinstance(value, list | tuple) and len(value) <= _SPELT_OUT:
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, Mapping) and len(value) <= _SPELT_OUT:
        return "{" + ", ".join(f"{name}: {_brief(item)}" for name, item in value.items()) + "}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else _short.repr(value)
