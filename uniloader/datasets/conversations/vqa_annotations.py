"""Joining a file of questions with the file of their answers, by `question_id`."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniloader.datasets.conversations.vqa_files import read_entries
from uniloader.datasets.conversations.vqa_forms import answers_in, details_of
from uniloader.datasets.splits import listed
from uniloader.io.parsing.json_files import id_field
from uniloader.io.storage.index_cache import table_of
from uniloader.utils.errors import DataError
from uniloader.utils.notes import note

Row = dict[str, Any]

_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "place": pa.string(),
        "image_id": pa.string(),
        "answers": pa.list_(pa.string()),
        "answer": pa.string(),
        "details": pa.string(),
    }
)
_ROWS_PER_LOOKUP = 16384


def with_annotations(rows: Iterator[Row], questions: str, annotations: str) -> Iterator[Row]:
    """Yield the `rows` of the file `questions`, with the answers and details in the file `annotations`.

    The two may be in any order. Notes tell of what either has and the other lacks.
    """
    chunk = list(
        itertools.islice(rows, _ROWS_PER_LOOKUP)
    )  # first, as it shows soonest that files are swapped
    table = _table(annotations)
    is_used, first_key = np.zeros(len(table), bool), chunk[0]["key"] if chunk else None
    unanswered: list[str] = []
    while chunk:
        positions = pc.index_in(pa.array([row["key"] for row in chunk]), table["key"])
        is_used[positions.drop_null().to_numpy()] = True
        for row, annotation in zip(chunk, table.take(positions).to_pylist(), strict=True):
            if annotation["key"] is None:
                unanswered.append(row["key"])
            yield row if annotation["key"] is None else _joined(row, annotation, annotations)
        chunk = list(itertools.islice(rows, _ROWS_PER_LOOKUP))
    unused = table["key"].filter(~is_used).to_pylist()
    if first_key is not None and not is_used.any():
        raise DataError(
            f"{annotations} has no answers to any question in {questions}. Its ids are like {unused[0]}, and "
            f"theirs like {first_key}. Give the two files of one split, or for a test set no ANNOTATIONS."
        )
    if unanswered:
        note(
            f"{len(unanswered)} questions have no answers in {annotations}: {listed(unanswered)}.", warn=True
        )
    if unused:
        note(f"{len(unused)} annotations have no question in {questions}: {listed(unused)}.", warn=True)


def _table(location: str) -> pa.Table:
    table = table_of(_annotations(location), _SCHEMA).combine_chunks()
    if not len(table):
        raise DataError(f"{location}: there are no annotations. For a test set, leave ANNOTATIONS out.")
    firsts = pc.index_in(table["key"], table["key"]).to_numpy()
    if len(repeats := np.flatnonzero(firsts != np.arange(len(table)))):
        first, second = table.take([firsts[repeats[0]], repeats[0]]).to_pylist()
        raise DataError(
            f"{location}, {second['place']}: the id {first['key']} is also that of {first['place']}. "
            "Keep one of them."
        )
    return table


def _annotations(location: str) -> Iterator[tuple[Any, ...]]:
    for place, entry in read_entries(location, "ANNOTATIONS"):
        where = f"{location}, {place}"
        if entry.keys().isdisjoint(("answers", "answer", "multiple_choice_answer")):
            raise DataError(f'{where}: "answers" is missing. Add it, or check that this is the right file.')
        key, image_id = id_field(entry, "question_id", where), id_field(entry, "image_id", where, "")
        yield key, place, image_id, *answers_in(entry, where), json.dumps(details_of(entry, where))


def _joined(row: Row, annotation: Row, location: str) -> Row:
    theirs, ours = annotation["image_id"], str(row["extra"].get("image_id", ""))
    if theirs and ours and theirs != ours:
        raise DataError(
            f"{location}, {annotation['place']}: the question {row['key']} is on the image {theirs} here, "
            f"but on {ours} in QUESTIONS. Give the two files of one release and split."
        )
    extra = row["extra"] | json.loads(annotation["details"])
    return row | {"answers": annotation["answers"], "answer": annotation["answer"], "extra": extra}
