"""A scene-graph scorer in plain loops, which shares no code with the package's."""

from statistics import fmean


def iou(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]) + 1, min(a[3], b[3]) - max(a[1], b[1]) + 1
    shared = max(width, 0) * max(height, 0)
    return shared / (sum((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b)) - shared)


def objects_of(graph):
    return [
        (int(label), *map(float, box)) for label, box in zip(graph["labels"], graph["boxes"], strict=True)
    ]


def ranked_triples(prediction, constrained):
    objects, offers = objects_of(prediction), []
    for (s, o), row in zip(prediction["pairs"], prediction["predicate_scores"], strict=True):
        weight = float(prediction["scores"][s] * prediction["scores"][o])
        offers += [(-weight * score, objects[s], objects[o], p) for p, score in enumerate(row.tolist()) if p]
    kept = {}
    for _, subject, other, predicate in sorted(offers):
        kept.setdefault((subject, other, constrained or predicate), (subject, other, predicate))
    return list(kept.values())


def recalled(target, kept):
    """(predicate, whether a kept triple matches) for each true triple."""
    objects = objects_of(target)

    def same(true, offered):
        return true[0] == offered[0] and iou(true[1:], offered[1:]) >= 0.5

    return [
        (p, any(p == q and same(objects[s], a) and same(objects[o], b) for a, b, q in kept))
        for s, o, p in target["relations"].tolist()
    ]


def scores(predictions, targets, mode, num_predicates, ks):
    result = {}
    for prefix in ("", "ng"):
        ranked = {key: ranked_triples(predictions[key], constrained=not prefix) for key in targets}
        for k in ks:
            images = [recalled(target, ranked[key][:k]) for key, target in targets.items()]
            result[f"{mode}_{prefix}R@{k}"] = _recall([[hit for _, hit in image] for image in images])
            result[f"{mode}_{prefix}mR@{k}"] = fmean(
                _recall([[hit for p, hit in image if p == predicate] for image in images])
                for predicate in range(1, num_predicates + 1)
            )
    return result


def _recall(images):
    return 100 * fmean([fmean(hits) for hits in images if hits] or [0])
