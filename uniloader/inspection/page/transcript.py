"""Reading a chat model's tokens back: their words, where turns begin, and which ones stand for an image.

All is learnt from the model's own template and processor, by giving them one turn or one image at a time.
"""

import bisect
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uniloader.processing import HuggingFaceProcessor
from uniloader.processing.answer_spans import shared_length
from uniloader.processing.chat_template import ChatTemplate, stand_in, turn
from uniloader.processing.conversation import Conversation
from uniloader.processing.fast.unfinished import finished
from uniloader.processing.token_places import searchable
from uniloader.utils.errors import DataError

_MOST_TOKENS_PER_WORD = 8
_INCOMPLETE = "\ufffd"


class Word(NamedTuple):
    """The text of one token, or of the few that spell one character together."""

    text: str
    ids: Sequence[int]
    is_trained: bool
    is_special: bool


@dataclass(eq=False)
class Medium:
    """One image or video of a conversation. `number` counts those of its `kind`, from 0."""

    kind: str
    number: int
    pixels: Any
    """The (T, H, W, 3) frames that the processor was given."""
    processed: Any = None
    """For an image, the `pixel_values` that the processor makes of it."""
    as_images: bool = False
    """Whether it is a video that the model gets as images."""
    span: slice | None = None
    """Its tokens, if they were found."""
    is_cut_off: bool = False


class Transcriber:
    """Reads the tokens that a processor and its chat template have made."""

    def __init__(self, processor: HuggingFaceProcessor) -> None:
        self._processor, self._template = processor, ChatTemplate(processor)
        self._tokenizer = processor.own_tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.content.strip()}
        self._joints = [*self._learn_joints()]

    def words(self, ids: Sequence[int], trained: Sequence[bool]) -> Iterator[Word]:
        """Yield the words of these tokens. Joined, they are the decoded text."""
        before = start = 0
        for stop in range(1, len(ids) + 1):
            text = self._decoded(ids[before:stop])  # after the word before, or a space may be dropped
            goes_on = stop < len(ids) and trained[stop] == trained[start] and ids[stop] not in self._special
            if text.endswith(_INCOMPLETE) and goes_on and stop - start < _MOST_TOKENS_PER_WORD:
                continue
            own = text[len(self._decoded(ids[before:start])) :]
            yield Word(own, ids[start:stop], trained[start], ids[start] in self._special)
            before, start = start, stop

    def turn_starts(self, words: Sequence[Word]) -> set[int]:
        """Return the places of the words that begin a turn, but for the first."""
        keys = [*map(_key, words)]
        text, ends = "".join(keys), [*itertools.accumulate(map(len, keys))]
        return {
            bisect.bisect_right(ends, match.start() + len(footer))
            for footer, header in self._joints
            for match in re.finditer(re.escape(footer + header), text)
        }

    def media(self, conversation: Conversation, ids: Sequence[int], is_cut: bool) -> list[Medium]:
        """Return the conversation's images and videos in its order, each with its place among the `ids`."""
        # Each kind has its own position, as a template may write a turn's images before its videos.
        tokens, done, media = searchable(ids), {"image": 0, "video": 0}, []
        for medium, runs in self._with_own_tokens(conversation):
            kind = "image" if medium.as_images else medium.kind
            spans = [*_one_after_another(runs, tokens, done[kind])]
            if len(spans) == len(runs):
                medium.span, done[kind] = slice(spans[0].start, spans[-1].stop), spans[-1].stop
            elif is_cut and runs[0]:  # unless its tokens are there, but are others beside another image
                medium.is_cut_off = set(statistics.multimode(runs[0])).isdisjoint(tokens[done[kind] :])
            media.append(medium)
        return media

    def _with_own_tokens(self, conversation: Conversation) -> Iterator[tuple[Medium, list[str]]]:
        """Each medium, with the run of tokens that it has alone, or with a run for each frame."""
        images, videos = enumerate(conversation.images), enumerate(conversation.videos)
        for part in (part for message in conversation.messages for part in message["content"]):
            if part["type"] == "image":
                number, image = next(images)
                run, processed = self._alone("image", image=[image])
                yield Medium("image", number, image[None], processed), [run]
            elif part["type"] == "video":
                number, video = next(videos)
                medium = Medium("video", number, video.frames)
                if self._processor.takes_videos and self._template.writes("video"):
                    yield medium, [self._alone("video", videos=[video])[0]]
                else:
                    medium.as_images = True
                    yield medium, [self._alone("image", image=[video.frames[0]])[0]] * len(video.frames)

    def _alone(self, kind: str, **media: Any) -> tuple[str, Any]:
        """The tokens and `pixel_values` for what the template writes for one image or video."""
        asked = turn("user", stand_in(0))
        plain = self._template([asked])
        marked = self._template([{**asked, "content": [{"type": kind}, *asked["content"]]}])
        start = shared_length(plain, marked)
        written = marked[start : len(marked) - shared_length(plain[start:][::-1], marked[start:][::-1])]
        inputs = finished(self._processor(text=written, add_special_tokens=False, **media))
        ids = inputs["input_ids"][0].tolist()
        # Plain tokens at either end may merge with the text around them.
        special = [place for place, token in enumerate(ids) if token in self._special]
        return searchable(ids[special[0] : special[-1] + 1] if special else []), inputs.get("pixel_values")

    def _learn_joints(self) -> Iterator[tuple[str, str]]:
        """What the template writes between two turns, as (the first's footer, the second's header)."""
        turns = [turn(role, stand_in(n)) for n, role in enumerate(["user", "assistant", "user"])]
        for count in (1, 2):
            try:
                last, followed = (
                    self._template(turns[:length]).partition(stand_in(count - 1))[2]
                    for length in (count, count + 1)
                )
            except DataError:  # it takes a single exchange, so there is no other joint
                return
            between = followed.partition(stand_in(count))[0]
            ending, joint = ([*map(_key, self._words_of(text))] for text in (last, between))
            shared = shared_length(ending, joint)
            if any(joint):
                yield "".join(joint[:shared]), "".join(joint[shared:])

    def _words_of(self, text: str) -> Iterator[Word]:
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return self.words(ids, [False] * len(ids))

    def _decoded(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _key(word: Word) -> str:
    """The word without white space, and such that no text that spells a special token passes for it."""
    return f"\0{word.ids[0]}\0" if word.is_special else "".join(word.text.replace("\0", "").split())


def _one_after_another(runs: Sequence[str], tokens: str, done: int) -> Iterator[slice]:
    for run in runs:
        if not run or (start := tokens.find(run, done)) < 0:
            return
        yield slice(start, done := start + len(run))
