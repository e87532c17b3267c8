"""How often each predicate joins two classes in the training data."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError, DataError

_MAX_ENTRIES = 2**26


class FrequencyPrior(nn.Module):
    """log P(predicate | subject's class, object's class), where a pair without a relation is background.

    The table is saved with the weights. With no `dataset` it is flat until they are loaded.
    """

    log_shares: Tensor

    def __init__(self, dataset: Dataset | None, num_classes: int, num_predicates: int) -> None:
        super().__init__()
        if num_classes**2 * num_predicates > _MAX_ENTRIES:
            raise ConfigError(
                f"FREQUENCY_PRIOR needs a table of {num_classes} × {num_classes} × {num_predicates} entries, "
                f"and the limit is {_MAX_ENTRIES:,}. Turn it off, or give the dataset a smaller VOCABULARY."
            )
        counts = np.zeros((num_classes, num_classes, num_predicates), np.float32)
        if dataset is not None:
            _count(dataset, counts)
        # One more sighting, shared as over all pairs, so that nothing is impossible.
        overall = counts.sum((0, 1), dtype=np.float64) + 1
        counts += overall / overall.sum()
        self.register_buffer("log_shares", torch.from_numpy(np.log(counts / counts.sum(2, keepdims=True))))

    def forward(self, subject_classes: Tensor, object_classes: Tensor) -> Tensor:
        return self.log_shares[subject_classes, object_classes]


def _count(dataset: Dataset, counts: NDArray[np.float32]) -> None:
    for index in range(len(dataset)):
        record = dataset[index]
        if record.labels is None or record.relations is None:
            continue
        labels = np.asarray(record.labels, np.int64).reshape(-1)
        subjects, others, predicates = np.unique(
            np.asarray(record.relations, np.int64).reshape(-1, 3), axis=0
        ).T
        unrelated = ~np.eye(len(labels), dtype=bool)
        try:
            unrelated[subjects, others] = False
            np.add.at(counts, (labels[subjects], labels[others], predicates), 1)
            np.add.at(counts[..., 0], tuple(labels[ends] for ends in unrelated.nonzero()), 1)
        except IndexError as error:
            raise DataError(
                f"{record.source or f'record {record.key}'}: a box, class or predicate is out of range "
                f"({error}). Fix the record, or set the head's NUM_CLASSES and NUM_PREDICATES."
            ) from None
