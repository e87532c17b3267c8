"""Recall of relation triples: R@K, mR@K and zR@K."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from uniloader.evaluation.scene_graph_matching import (
    Graph,
    first_hits,
    read_prediction,
    read_target,
    top_triples,
)
from uniloader.utils.errors import ConfigError, DataError, suggest

Mode = Literal["PredCls", "SGCls", "SGDet"]
Triple = tuple[int, int, int]
"""The subject's class, the object's class and the predicate."""

DEFAULT_KS = (20, 50, 100)
CONSTRAINTS = ("", "ng")
"""What a metric's name starts with, under the graph constraint and without it."""


class Matches(NamedTuple):
    """One image's true class triples, and for each of `CONSTRAINTS` the rank that recalled them."""

    triples: NDArray[np.int64]
    ranks: NDArray[np.float64]

    @classmethod
    def of(cls, truth: Graph, rankings: Sequence[tuple[Graph, Any]], iou_threshold: float) -> "Matches":
        ranks = [first_hits(truth, ranked, iou_threshold) for ranked, _ in rankings]
        return cls(truth.class_triples(), np.stack(ranks))

    def only(self, chosen: Any) -> "Matches":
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
    """R@K and mR@K, with the graph constraint and without (`ng`), named like `PredCls_mR@50`.

    Both mappings go by image id and use the same pixels. A prediction has `boxes`, `labels`, `scores`,
    `pairs` and `predicate_scores`; a target has `boxes`, `labels` and `relations`. A target without a
    prediction scores 0. `num_predicates` leaves out the background, and by default follows from the
    scores. With `train_triples`, as (subject class, object class, predicate), zR@K is reported too.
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
    """All metrics, or none if no image has a true relation."""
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
        metrics |= {f"z{name}": value for name, value in recalls(unseen, ks).items() if name[0] == "R"}
    return {f"{mode}_{name}": value for name, value in metrics.items()}


def recalls(matches: Iterable[Matches], ks: Sequence[int]) -> dict[str, float]:
    """R@K and ngR@K, in percent, averaged over the images that have a true triple."""
    shares = [(m.ranks[..., None] <= np.array(ks)).mean(1) for m in matches if len(m.triples)]
    return {
        f"{prefix}R@{k}": 100 * fmean(share[row, column] for share in shares)
        for row, prefix in enumerate(CONSTRAINTS if shares else ())
        for column, k in enumerate(ks)
    }


def by_predicate(matches: Iterable[Matches]) -> dict[int, list[Matches]]:
    """For each predicate that occurs, its triples in each image that has it. 0, the unknown, is none."""
    groups: dict[int, list[Matches]] = {}
    for image in matches:
        for predicate in set(image.triples[:, 2].tolist()) - {0}:
            groups.setdefault(predicate, []).append(image.only(image.triples[:, 2] == predicate))
    return dict(sorted(groups.items()))
