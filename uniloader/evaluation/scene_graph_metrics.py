"""Ranking an image's predicted relation triples, and their recall: R@K, mR@K and zR@K."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from uniloader.evaluation.evaluator import as_numpy, box_iou, to_numpy
from uniloader.utils.errors import ConfigError, DataError, suggest

Mode = Literal["PredCls", "SGCls", "SGDet"]
Triple = tuple[int, int, int]
"""The subject's class, the object's class and the predicate."""

DEFAULT_KS = (20, 50, 100)
CONSTRAINTS = ("", "ng")
"""What a metric's name starts with, under the graph constraint and without it."""


class Graph(NamedTuple):
    """An image's objects, and its relations as rows of (subject, object, predicate)."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    relations: NDArray[np.int64]

    def class_triples(self) -> NDArray[np.int64]:
        """Return each relation as (subject's class, object's class, predicate)."""
        return np.column_stack([self.labels[self.relations[:, :2]], self.relations[:, 2]])


class Prediction(NamedTuple):
    """A model's scored objects, and each pair's score for every predicate. Column 0 is the background."""

    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    pairs: NDArray[np.int64]
    predicate_scores: NDArray[np.floating]


def read_target(target: Mapping[str, Any] | None, where: str) -> Graph:
    """Check and convert an image's annotations, or give an empty graph. Errors start with `where`."""
    target = target or {}
    boxes = _rows(target.get("boxes"), np.float64, 4, f"{where}: the true boxes")
    labels = _rows(target.get("labels"), np.int64, None, f"{where}: the true labels")
    relations = _rows(target.get("relations"), np.int64, 3, f"{where}: the true relations")
    _check_ends(relations[:, :2], min(len(boxes), len(labels)), f"{where}: a true relation")
    if (relations[:, 2] < 0).any():
        raise DataError(f"{where}: a true predicate is negative. Number them from 1; 0 is an unknown one.")
    return Graph(boxes, labels, relations)


def read_prediction(graph: Mapping[str, Any] | None, where: str, scored_objects: bool) -> Prediction:
    """Check and convert a model's graph. Without `scored_objects`, every object's score is 1."""
    needed = [name for name in Prediction._fields if scored_objects or name != "scores"]
    if graph and (missing := [name for name in needed if name not in graph]):
        raise DataError(f'{where}: the predicted graph lacks "{missing[0]}". Give {", ".join(needed)}.')
    graph = graph or {}
    boxes = _rows(graph.get("boxes"), np.float64, 4, f"{where}: the predicted boxes")
    labels = _rows(graph.get("labels"), np.int64, None, f"{where}: the predicted labels")
    given = graph.get("scores") if scored_objects else np.ones(len(boxes))
    scores = _rows(given, np.float64, None, f"{where}: the object scores")
    pairs = _rows(graph.get("pairs"), np.int64, 2, f"{where}: the predicted pairs")
    table = as_numpy(graph.get("predicate_scores", []))
    table = table if table.dtype == np.float32 else table.astype(np.float64, copy=False)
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
    finite = np.isfinite(boxes).all(1) & np.isfinite(scores)
    kept = slice(None) if finite.all() else finite[pairs].all(1)
    return Prediction(
        np.where(finite[:, None], boxes, 0), labels, np.where(finite, scores, 0), pairs[kept], table[kept]
    )


def top_triples(prediction: Prediction, limit: int) -> list[tuple[Graph, NDArray[np.float64]]]:
    """Return the best `limit` triples and their scores: first with the graph constraint, then without.

    The result depends on the set of predictions alone. Objects of equal class and box are one object, a
    repeated triple keeps its best score, and ties go by class, box and predicate, not by position.
    """
    boxes, labels, scores, pairs, predicate_scores = prediction
    if not predicate_scores[:, 1:].size:
        return [(Graph(boxes, labels, np.zeros((0, 3), np.int64)), np.zeros(0))] * 2
    first, identity = _distinct(np.column_stack([labels, boxes]))
    subjects, others = pairs.T
    codes = identity[subjects] * len(first) + identity[others]
    weights = scores[subjects] * scores[others]
    rows = _contenders(weights * _best_predicates(predicate_scores), codes, limit)
    codes, products = codes[rows], weights[rows, None] * predicate_scores[rows, 1:]
    order = np.argsort(codes)
    codes, starts = np.unique(codes[order], return_index=True)
    ends = first[np.column_stack(np.divmod(codes, len(first)))]
    table = np.maximum.reduceat(np.where(np.isfinite(products), products, -1)[order], starts)

    def ranked(cells: NDArray[np.int64]) -> tuple[Graph, NDArray[np.float64]]:
        values = table.ravel()[cells]
        least = np.partition(values, -limit)[-limit] if len(values) > limit else 0
        contenders = np.flatnonzero(values >= max(least, 0))
        best = contenders[np.argsort(-values[contenders], kind="stable")[:limit]]
        rows, columns = np.divmod(cells[best], table.shape[1])
        return Graph(boxes, labels, np.column_stack([ends[rows], columns + 1])), values[best]

    return [ranked(np.arange(len(table)) * table.shape[1] + table.argmax(1)), ranked(np.arange(table.size))]


def _best_predicates(table: NDArray[np.floating]) -> NDArray[np.floating]:
    """Each row's highest score but the background's. `max(1)` takes several times as long on short rows."""
    starts = np.arange(0, table.size, table.shape[1])
    return np.maximum.reduceat(table.ravel(), np.column_stack([starts, starts + 1]).ravel())[1::2]


def _distinct(rows: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The index and the inverse that `np.unique(rows, axis=0)` gives, in a fraction of its time."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.concatenate([[True], (rows[order[1:]] != rows[order[:-1]]).any(1)])
    return order[is_new], (is_new.cumsum() - 1)[np.argsort(order)]


def _contenders(best: NDArray[np.float64], codes: NDArray[np.int64], limit: int) -> NDArray[np.intp]:
    """The rows that may hold one of the best `limit` triples, given each row's `best` score and pair's code.

    They are few, and only their predicates need be ranked. A row whose best is not finite may hold any score.
    """
    is_known = np.isfinite(best)
    known, count = np.where(is_known, best, -1), limit
    while count < len(best):
        is_high = known >= np.partition(known, -count)[-count]
        if len(np.unique(codes[is_high])) >= limit:  # a pair may have several rows
            return np.flatnonzero(is_high | ~is_known)
        count *= 2
    return np.arange(len(best))


def _first_hits(truth: Graph, ranked: Graph, is_same: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each true triple, the rank from 1 of the first prediction that recalls it, or infinity.

    `is_same` tells which predicted objects match each true one.
    """
    true, offered = truth.relations.T[..., None], ranked.relations.T
    hits = is_same[true[0], offered[0]] & is_same[true[1], offered[1]] & (true[2] == offered[2])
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


class Matches(NamedTuple):
    """One image's true class triples, and for each of `CONSTRAINTS` the rank that recalled them."""

    triples: NDArray[np.int64]
    ranks: NDArray[np.float64]

    @classmethod
    def of(cls, truth: Graph, rankings: Sequence[tuple[Graph, Any]], iou_threshold: float) -> "Matches":
        """Find the true triples in the rankings that `top_triples` returned."""
        triples, objects = truth.class_triples(), rankings[0][0]  # all rankings have the same
        is_same = box_iou(truth.boxes[:, None], objects.boxes[None], inclusive=True) >= iou_threshold
        count = min(len(truth.boxes), len(truth.labels))
        is_same = is_same[:count] & (truth.labels[:count, None] == objects.labels)
        return cls(triples, np.stack([_first_hits(truth, ranked, is_same) for ranked, _ in rankings]))

    def only(self, chosen: Any) -> "Matches":
        """Return the matches of the `chosen` triples, given as a mask."""
        return Matches(self.triples[chosen], self.ranks[:, chosen])


def scene_graph_scores(
    predictions: Mapping[Any, Mapping[str, Any]],
    targets: Mapping[Any, Mapping[str, Any]],
    mode: Mode = "PredCls",
    *,
    num_predicates: int | None = None,
    ks: Sequence[int] = DEFAULT_KS,
    iou_threshold: float = 0.5,
    train_triples: Collection[Triple] | None = None,
) -> dict[str, float]:
    """Return R@K and mR@K, with the graph constraint and without (`ng`), named like `PredCls_mR@50`.

    Args:
        predictions: By image id, the `boxes`, `labels`, `scores`, `pairs` and `predicate_scores`.
        targets: By image id, the `boxes`, `labels` and `relations`, in the same pixels. An image without a
            prediction scores 0.
        mode: The protocol. PredCls ignores the objects' `scores`.
        num_predicates: Without the background. By default it follows from the width of the scores.
        ks: The numbers of triples to keep.
        iou_threshold: The IoU from which a box matches.
        train_triples: The training set's (subject class, object class, predicate). They add zR@K.

    Raises:
        DataError: A graph is malformed, or a prediction has no target.
    """
    check_protocol(mode, ks, iou_threshold)
    if strays := [key for key in predictions if key not in targets]:
        raise DataError(f"the prediction for {strays[0]!r} has no target. Use the same ids for both.")
    matches, widest = [], 1
    for key, target in targets.items():
        prediction = read_prediction(predictions.get(key), f"image {key!r}", mode != "PredCls")
        widest = max(widest, prediction.predicate_scores.shape[1])
        truth = read_target(target, f"image {key!r}")
        matches.append(Matches.of(truth, top_triples(prediction, max(ks)), iou_threshold))
    return recall_metrics(matches, mode, num_predicates or widest - 1, ks, train_triples)


def check_protocol(mode: str, ks: Sequence[int], iou_threshold: float) -> None:
    """Raise `ConfigError` unless the mode, the values of K and the threshold are valid."""
    if mode not in get_args(Mode):
        raise ConfigError(f"there is no scene-graph mode {mode}. {suggest(mode, get_args(Mode))}")
    if not ks or min(ks) < 1:
        raise ConfigError(f"KS is {list(ks)}. Give numbers of triples to keep, such as [20, 50, 100].")
    if not 0 < iou_threshold <= 1:
        raise ConfigError(f"IOU_THRESHOLD is {iou_threshold}. Give a number above 0, up to 1.")


def recall_metrics(
    matches: Sequence[Matches],
    mode: str,
    num_predicates: int,
    ks: Sequence[int],
    train_triples: Collection[Triple] | None,
) -> dict[str, float]:
    """Return all metrics, as `scene_graph_scores` names them, or none if no image has a true relation."""
    if not (metrics := recalls(matches, ks)):
        return {}
    groups = by_predicate(matches)
    per_predicate = [recalls(group, ks) for group in groups.values()]
    for prefix in CONSTRAINTS:
        for k in ks:
            total = sum(own[f"{prefix}R@{k}"] for own in per_predicate)
            metrics[f"{prefix}mR@{k}"] = total / max(1, num_predicates, *groups)
    if train_triples is not None:
        seen = set(train_triples)
        unseen = [m.only([tuple(triple) not in seen for triple in m.triples.tolist()]) for m in matches]
        if own := recalls(unseen, ks):
            metrics |= {f"zR@{k}": own[f"R@{k}"] for k in ks}
    return {f"{mode}_{name}": value for name, value in metrics.items()}


def recalls(matches: Iterable[Matches], ks: Sequence[int]) -> dict[str, float]:
    """Return R@K and ngR@K, in percent, averaged over the images that have a true triple."""
    if not (ranks := [m.ranks for m in matches if len(m.triples)]):
        return {}
    counts = np.array([own.shape[1] for own in ranks])
    is_recalled = np.hstack(ranks)[:, None] <= np.array(ks)[:, None]
    shares = np.add.reduceat(is_recalled, counts.cumsum() - counts, axis=2, dtype=np.int64) / counts
    return {
        f"{prefix}R@{k}": 100 * fmean(shares[row, column].tolist())
        for row, prefix in enumerate(CONSTRAINTS)
        for column, k in enumerate(ks)
    }


def by_predicate(matches: Iterable[Matches]) -> dict[int, list[Matches]]:
    """Split the images' matches by predicate, leaving out 0, the unknown one."""
    groups: dict[int, list[Matches]] = {}
    for image in matches:
        for predicate in set(image.triples[:, 2].tolist()) - {0}:
            groups.setdefault(predicate, []).append(image.only(image.triples[:, 2] == predicate))
    return dict(sorted(groups.items()))
