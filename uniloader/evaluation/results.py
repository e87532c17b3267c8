"""What a model has predicted, record by record and in plain values, as a predictor returns it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from uniloader.config import BuildContext
from uniloader.evaluation.evaluator import to_numpy
from uniloader.structures import Batch

Result = dict[str, Any]


def by_record(batch: Batch, outputs: Any, context: BuildContext) -> list[Result]:
    """Share out what `predict` returned among the records, for an evaluator that has no `describe`.

    A record gets its row of each value with one for each record, its rows of one with a row for each entry
    of `text_to_image`, and the whole of any other. Outputs that are no mapping are called `prediction`.
    """
    count, owners = len(batch["keys"]), to_numpy(batch.get("text_to_image", []))
    results: list[Result] = [
        {"texts": context.dataset[n].captions} if len(owners) else {} for n in range(count)
    ]
    for name, value in (outputs if isinstance(outputs, Mapping) else {"prediction": outputs}).items():
        has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        for row, result in enumerate(results):
            if has_rows and len(value) == len(owners) > 0:
                result[name] = [value[text] for text in np.flatnonzero(owners == row)]
            else:
                result[name] = value[row] if has_rows and len(value) == count else value
    return results


def plain(value: Any) -> Any:
    """Return `value` with lists for its tensors and arrays. Those of three or more axes become arrays."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return to_numpy(value) if value.ndim > 2 else value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def name_of(names: Sequence[str], number: int) -> str | int:
    """Return the name of an id or, if it has none, the id."""
    return names[number] if 0 <= number < len(names) else number
