"""What each kind of component must have. These are protocols: a user's class inherits from nothing."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.random import Generator

from uniloader.structures.record import Record
from uniloader.structures.sample import Sample

Batch = dict[str, Any]

IGNORE_LABEL = -100


class Dataset(Protocol):
    """May also have `metadata`, `fingerprint()` and `default_sampler`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Record: ...


class Sampler(Protocol):
    """`order` gives one pass: `len(self)` dataset indices, which may be computed lazily."""

    def __len__(self) -> int: ...
    def order(self, pass_index: int, rng: Generator, /) -> Sequence[int]: ...


class Transform(Protocol):
    """May also have `for_test()`, giving its deterministic twin, or None to be dropped in evaluation."""

    def __call__(self, sample: Sample, rng: Generator, /) -> Sample: ...


class Task(Protocol):
    """The loader adds `keys`, `group_ids`, `images` and their sizes to what `collate` returns.

    May also have `default_head`, `default_evaluator`, `uses_pixels = False` to skip decoding, and
    `finish(batch)`, which runs last, in the consuming process.
    """

    @property
    def requires(self) -> Sequence[str]:
        """The fields that every record must have. A video counts as an `image`."""

    def encode(self, sample: Sample, rng: Generator, /) -> dict[str, Any]: ...
    def collate(self, items: list[dict[str, Any]], /) -> Batch: ...


class Tokenizer(Protocol):
    """A text is encoded as `prefix_ids`, its tokens, then `suffix_ids`."""

    vocab_size: int
    pad_id: int
    mask_id: int | None
    prefix_ids: list[int]
    suffix_ids: list[int]
    special_ids: frozenset[int]

    def tokenize(self, text: str, /) -> tuple[list[int], list[int]]:
        """The text's token ids, with nothing added, and for each the number of its word."""

    def decode(self, ids: Sequence[int], /) -> str:
        """The text of `ids`, without special tokens."""


class Mixer(Protocol):
    """May also have `next_change(step)`: the first later step with other weights, or None for never."""

    def weights(self, step: int, /) -> Mapping[str, float]: ...


class Model(Protocol):
    """A `torch.nn.Module`. A loss is a mean, or a (sum, count) that the trainer averages exactly."""

    def forward(self, task_name: str, batch: Batch, /) -> Mapping[str, Any]: ...
    def predict(self, task_name: str, batch: Batch, /) -> Any: ...


class Evaluator(Protocol):
    """`process` sees each rank's batches; `evaluate` is called on all ranks and answers on rank 0."""

    def reset(self) -> None: ...
    def process(self, batch: Batch, outputs: Any, /) -> None: ...
    def evaluate(self) -> Mapping[str, float] | None: ...
