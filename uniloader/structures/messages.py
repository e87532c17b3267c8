"""The turns of a conversation, and the places of its images and videos in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from uniloader.utils.errors import DataError

Message = dict[str, Any]
"""A `role`, a `content` that is a list of parts, and whatever else the turn has, such as `tool_calls`."""

_MARKERS = {"image": ("<image>", "<ImageHere>", "<IMG_CONTEXT>"), "video": ("<video>", "<VIDEO_CONTEXT>")}


class MarkerError(DataError):
    """A conversation marks other images or videos than it has."""


def text_part(text: str) -> dict[str, Any]:
    """Return the part of a message that holds `text`."""
    return {"type": "text", "text": text}


def with_parts(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Return copies of the `messages` in which each content is a list of parts."""

    def parts(content: Any) -> list[Any]:
        return [text_part(content or "")] if content is None or isinstance(content, str) else list(content)

    return [{**message, "content": parts(message.get("content"))} for message in messages]


def count_parts(messages: Iterable[Message], kind: str) -> int:
    """Return how many parts are of the `kind`, such as "image"."""
    return sum(part["type"] == kind for message in messages for part in message["content"])


def with_media_placed(messages: Sequence[Message], images: int, videos: int) -> list[Message]:
    """Return the `messages` with a part for each of so many images and videos, and no marker in their texts.

    Media that nothing marks go before the first user turn's text.

    Raises:
        MarkerError: The parts and markers do not match the files.
    """
    placed = list(messages)
    for kind, files in (("video", videos), ("image", images)):
        pattern = re.compile("|".join(_MARKERS[kind]))
        texts = [part["text"] for message in placed for part in message["content"] if part["type"] == "text"]
        parts, markers = count_parts(placed, kind), sum(len(pattern.findall(text)) for text in texts)
        if files and not parts and not markers:
            first = next((n for n, message in enumerate(placed) if message["role"] == "user"), 0)
            placed[first] = {**placed[first], "content": [{"type": kind}] * files + placed[first]["content"]}
        elif parts + markers != files and not parts == markers == files:
            raise MarkerError(
                f"it marks {parts + markers} {kind}s, but has {files}. Give each file one <{kind}>."
            )
        elif markers:
            placed = [
                _without_markers(message, pattern, kind if parts < files else None) for message in placed
            ]
    return placed


def _without_markers(message: Message, pattern: re.Pattern[str], kind: str | None) -> Message:
    content = []
    for part in message["content"]:
        if part["type"] != "text" or len(pieces := pattern.split(part["text"])) == 1:
            content.append(part)
            continue
        for number, piece in enumerate(pieces):
            content += [{"type": kind}] if number and kind else []
            piece = piece.removeprefix("\n") if number else piece
            piece = piece.removesuffix("\n") if number < len(pieces) - 1 else piece
            content += [text_part(piece)] if piece else []
    return {**message, "content": content}
