"""What each kind of component must have. Most are protocols: a user's class inherits from nothing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.random import Generator

from uniloader.structures.record import Record, Sample

Batch = dict[str, Any]
"""What a loader yields: the result of the task's `collate`, with the loader's own keys added."""

IGNORE_LABEL = -100
"""In `labels`, marks a position that has no loss."""


class Dataset(Protocol):
    """A sequence of records. It may also have `metadata`, `fingerprint()`, `default_sampler` and shards."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Record: ...


class Sampler(Protocol):
    """The order in which a task visits its dataset. Its length is that of one pass."""

    def __len__(self) -> int: ...
    def order(self, pass_index: int, rng: Generator, /) -> Sequence[int]:
        """Return the dataset indices of one pass, for all ranks together. They may be computed lazily."""


class Transform(Protocol):
    """Changes a sample, in place if it likes, and returns it. It is called once for each image or clip.

    It may also have `for_test()`, which returns its form for evaluation, or None to be dropped there.
    """

    def __call__(self, sample: Sample, rng: Generator, /) -> Sample: ...


class Task(Protocol):
    """One training objective: it turns samples into a batch.

    It may also have `default_head`, `default_evaluator`, `uses_pixels = False` to skip decoding,
    `single_image = True` to refuse records with several, and `finish(batch)`, which runs last, on the device.
    """

    @property
    def requires(self) -> Sequence[str]:
        """The fields that every record must have. `image` stands for exactly one image or video."""

    def encode(self, sample: Sample, rng: Generator, /) -> dict[str, Any]:
        """Return what `collate` needs to know of one transformed sample."""

    def collate(self, items: list[dict[str, Any]], /) -> Batch:
        """Join the results of `encode` into a batch. The loader adds `keys`, `images` and their sizes."""


class Tokenizer(Protocol):
    """Turns text into ids and back. A text is encoded as `prefix_ids`, its tokens, then `suffix_ids`."""

    vocab_size: int
    pad_id: int
    mask_id: int | None
    prefix_ids: list[int]
    suffix_ids: list[int]
    special_ids: frozenset[int]

    def tokenize(self, text: str, /) -> tuple[list[int], list[int]]:
        """Return the text's token ids, with nothing added, and for each the number of its word."""

    def decode(self, ids: Sequence[int], /) -> str:
        """Return the text of `ids`, without special tokens."""


class Mixer(Protocol):
    """Shares the steps among the tasks.

    It may also have `next_change(step)`, which returns the first later step with other weights, or None.
    """

    def weights(self, step: int, /) -> Mapping[str, float]:
        """Return each task's weight at `step`. Its share of the steps is its weight over the sum."""


class Model(Protocol):
    """A `torch.nn.Module` that serves every task of a config."""

    def forward(self, task_name: str, batch: Batch, /) -> Mapping[str, Any]:
        """Return the losses by name. Each is a mean, or a (sum, count) that the trainer averages exactly."""

    def predict(self, task_name: str, batch: Batch, /) -> Any:
        """Return what the task's evaluator scores."""


class Evaluator(Protocol):
    """Scores a model's predictions on one test set."""

    def reset(self) -> None:
        """Forget the last evaluation."""

    def process(self, batch: Batch, outputs: Any, /) -> None:
        """Take one of this rank's batches, and what the model's `predict` returned for it."""

    def evaluate(self) -> Mapping[str, float] | None:
        """Return the scores by name. It is called on all ranks, and only rank 0's answer is used."""


class Wrapper(ABC):
    """A dataset whose records are held by others."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record:
        dataset, own_index = self.locate(index)
        return dataset[own_index]

    @abstractmethod
    def locate(self, index: int) -> tuple[Dataset, int]:
        """Return the dataset one level down that has this record, and its index there."""


class Joined(Wrapper):
    """A dataset that is its `parts`, one after another."""

    parts: list[Dataset]


def members_of(dataset: Dataset) -> list[Dataset]:
    """The datasets that were listed to be read as this one, or else itself."""
    return dataset.parts if isinstance(dataset, Joined) else [dataset]


def locate(dataset: Dataset, index: int) -> tuple[Dataset, int]:
    """The dataset that really holds a record, behind any wrappers, and the record's index there."""
    while isinstance(dataset, Wrapper):
        dataset, index = dataset.locate(index)
    return dataset, index
