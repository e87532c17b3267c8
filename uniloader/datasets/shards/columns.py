"""Choosing among the columns of an Arrow schema, alike for Parquet and for Hugging Face's datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from uniloader.datasets.fields import Choice, Fields, read_row
from uniloader.datasets.fields.conversation import holds_conversation, preference_column, preference_error
from uniloader.datasets.fields.values import as_video_if_one
from uniloader.datasets.shards.cells import Cells
from uniloader.io.storage.errors import bad_file
from uniloader.utils.credentials import redact

MEDIA_COLUMNS = ("image", "jpg", "jpeg", "png", "webp", "img", "image_bytes", "video", "mp4", "image.path")
TEXT_COLUMNS = ("text", "caption", "txt", "captions")
KEY_COLUMNS = ("key", "__key__")
ORDER = {"media": (MEDIA_COLUMNS, "file_name"), "captions": (TEXT_COLUMNS,), "key": KEY_COLUMNS}

_TEXT_FIELDS = ("captions", "key", "question", "answer")


def example_row(cells: Cells, redundant: Callable[[Sequence[str]], list[str]]) -> dict[str, Any]:
    """A row to choose columns by, in which those that are `redundant` do not compete for a field."""
    example = dict(cells.example)
    for usual in (MEDIA_COLUMNS, TEXT_COLUMNS):
        if len(rivals := [name for spec in usual for name in example if name.lower() == spec]) > 1:
            example |= dict.fromkeys(redundant(rivals))
    return example


def choose(fields: Fields, example: dict[str, Any], location: str, other_way: str = "") -> Choice:
    """The columns to read. Where they are not clear, the error also advises the `other_way`."""
    choice = fields.choose(example, location)
    choice.require_named(location)
    is_usual = {*MEDIA_COLUMNS, *TEXT_COLUMNS, "file_name"} & {name.lower() for name in example}
    cells = choice.conversation_in(example)
    if (
        not is_usual
        and not fields.given
        and holds_conversation(cells)
        and (column := preference_column(cells))
    ):
        raise preference_error(column, redact(location))
    found = choice.columns.keys() - {"key"} - ({"labels"} - fields.given.keys())
    if not found or (not is_usual and not fields.given and choice.overlooked and "messages" not in found):
        raise bad_file(
            location,
            "it is not clear which columns to read. Set FIELDS: {image: ..., captions: ...}, with [] for "
            f"one that it lacks{other_way}. The columns are: {', '.join(example)}.",
        )
    return choice


def columns_read(choice: Choice, cells: Cells) -> tuple[list[str], set[str]]:
    """The top-level columns that `choice` reads, and the dotted paths at which bytes are text."""
    paths = [path for name in choice.columns for path in choice.sources(name)]
    texts = {path for name in _TEXT_FIELDS for path in choice.sources(name)}
    return cells.columns_of([*paths, *choice.conversation.values(), *choice.possible_bounds()]), texts


def row_values(choice: Choice, cells: Cells, row: dict[str, Any], where: str) -> dict[str, Any]:
    """The fields in a `row` that `cells` has read, as `read_row` gives them."""
    values = read_row(choice, row, where)
    conversation = values["messages"]["row"] if "messages" in values else {}
    for name, value in conversation.items():
        conversation[name] = cells.as_written(choice.conversation[name], value)
    return as_video_if_one(values, "image" in values and choice.names_video)
