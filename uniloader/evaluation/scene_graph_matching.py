"""One image's predicted graph: ranking its triples, and finding the true ones among them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uniloader.evaluation.boxes import box_iou
from uniloader.evaluation.evaluator import to_numpy
from uniloader.utils.errors import DataError


class Graph(NamedTuple):
    """Objects, and rows of (subject, object, predicate) among them."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    relations: NDArray[np.int64]

    def class_triples(self) -> NDArray[np.int64]:
        """Each relation as (subject's class, object's class, predicate)."""
        return np.column_stack([self.labels[self.relations[:, :2]], self.relations[:, 2]])


class Prediction(NamedTuple):
    """Scored objects, and each pair's score for every predicate, column 0 being the background."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    pairs: NDArray[np.int64]
    predicate_scores: NDArray[np.float64]


def read_target(target: Mapping[str, Any] | None, where: str) -> Graph:
    """The annotations as checked arrays. An image with none has an empty graph."""
    target = target or {}
    boxes = _rows(target.get("boxes"), np.float64, 4, f"{where}: the true boxes")
    labels = _rows(target.get("labels"), np.int64, None, f"{where}: the true labels")
    relations = _rows(target.get("relations"), np.int64, 3, f"{where}: the true relations")
    _check_ends(relations[:, :2], min(len(boxes), len(labels)), f"{where}: a true relation")
    if (relations[:, 2] < 0).any():
        raise DataError(f"{where}: a true predicate is negative. Number them from 1; 0 is an unknown one.")
    return Graph(boxes, labels, relations)


def read_prediction(graph: Mapping[str, Any] | None, where: str, scored_objects: bool) -> Prediction:
    """A model's graph as checked arrays. Without `scored_objects`, every object's score is 1."""
    needed = [name for name in Prediction._fields if scored_objects or name != "scores"]
    if graph and (missing := [name for name in needed if name not in graph]):
        raise DataError(f'{where}: the predicted graph lacks "{missing[0]}". Give {", ".join(needed)}.')
    graph = graph or {}
    boxes = _rows(graph.get("boxes"), np.float64, 4, f"{where}: the predicted boxes")
    labels = _rows(graph.get("labels"), np.int64, None, f"{where}: the predicted labels")
    given = graph.get("scores") if scored_objects else np.ones(len(boxes))
    scores = _rows(given, np.float64, None, f"{where}: the object scores")
    pairs = _rows(graph.get("pairs"), np.int64, 2, f"{where}: the predicted pairs")
    table = to_numpy(graph.get("predicate_scores", []), np.float64)
    table = table.reshape(0, 1) if table.shape == (0,) else table
    if not len(boxes) == len(labels) == len(scores) or table.ndim != 2 or len(table) != len(pairs):
        raise DataError(
            f"{where}: got {len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores, and predicate "
            f"scores of shape {table.shape} for {len(pairs)} pairs. Give one row for each box and each pair."
        )
    _check_ends(pairs, len(boxes), f"{where}: a predicted pair")
    if (scores < 0).any() or (table < 0).any():
        raise DataError(f"{where}: a score is negative. Scores get multiplied, so give probabilities.")
    # An object with a NaN in it takes part in no triple.
    sound = np.isfinite(boxes).all(1) & np.isfinite(scores)
    kept = sound[pairs].all(1)
    return Prediction(
        np.where(sound[:, None], boxes, 0), labels, np.where(sound, scores, 0), pairs[kept], table[kept]
    )


def top_triples(prediction: Prediction, limit: int) -> list[tuple[Graph, NDArray[np.float64]]]:
    """The best `limit` triples and their scores: first with the graph constraint, then without.

    The result depends on the set of predictions alone. Objects of equal class and box are one object, a
    repeated triple keeps its best score, and ties go by class, box and predicate, not by position.
    """
    boxes, labels, scores, pairs, predicate_scores = prediction
    if not predicate_scores[:, 1:].size:
        return [(Graph(boxes, labels, np.zeros((0, 3), np.int64)), np.zeros(0))] * 2
    objects = np.column_stack([labels, boxes])
    _, first, identity = np.unique(objects, axis=0, return_index=True, return_inverse=True)
    codes = identity.reshape(-1)[pairs] @ np.array([len(first), 1])
    order = np.argsort(codes)
    codes, starts = np.unique(codes[order], return_index=True)
    ends = first[np.column_stack(np.divmod(codes, len(first)))]
    products = scores[pairs].prod(1)[:, None] * predicate_scores[:, 1:]
    table = np.maximum.reduceat(np.where(np.isfinite(products), products, -1)[order], starts)

    def ranked(cells: NDArray[np.int64]) -> tuple[Graph, NDArray[np.float64]]:
        values = table.ravel()[cells]
        least = np.partition(values, -limit)[-limit] if len(values) > limit else 0
        contenders = np.flatnonzero(values >= max(least, 0))
        best = contenders[np.argsort(-values[contenders], kind="stable")[:limit]]
        rows, columns = np.divmod(cells[best], table.shape[1])
        return Graph(boxes, labels, np.column_stack([ends[rows], columns + 1])), values[best]

    return [ranked(np.arange(len(table)) * table.shape[1] + table.argmax(1)), ranked(np.arange(table.size))]


def first_hits(truth: Graph, ranked: Graph, iou_threshold: float) -> NDArray[np.float64]:
    """For each true triple, the rank from 1 of the first prediction that recalls it, or infinity."""
    overlaps = box_iou(truth.boxes[:, None], ranked.boxes[None], inclusive=True) >= iou_threshold
    hits = (truth.class_triples()[:, None] == ranked.class_triples()).all(2)
    for end in (0, 1):
        hits &= overlaps[np.ix_(truth.relations[:, end], ranked.relations[:, end])]
    return np.where(hits, np.arange(1, hits.shape[1] + 1), np.inf).min(1, initial=np.inf)


def _rows(values: Any, dtype: Any, width: int | None, what: str) -> NDArray[Any]:
    array = to_numpy([] if values is None else values, dtype)
    tail = () if width is None else (width,)
    if not array.size:
        return array.reshape(0, *tail)
    if not array.ndim or array.shape[1:] != tail:
        raise DataError(f"{what} have the shape {array.shape}. Give {f'(N, {width})' if tail else '(N,)'}.")
    return array


def _check_ends(pairs: NDArray[np.int64], objects: int, what: str) -> None:
    if (outside := pairs[(pairs < 0) | (pairs >= objects)]).size:
        raise DataError(f"{what} names the object {outside[0]}, but there are {objects}. Number them from 0.")
