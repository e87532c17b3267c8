"""The optional abilities of each kind of component.

A component declares one by having an attribute of that name. `Traits.of` looks for them once, and all other
code reads the result. To add an ability, add a field here.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from uniloader.config.registry import BUILT_IN
from uniloader.structures.contracts import Batch, Transform
from uniloader.structures.record import Metadata, Sample


@dataclass(frozen=True, eq=False)
class Traits:
    """A component, and its optional attributes. A field's default stands for one that it lacks."""

    component: Any

    @classmethod
    def of(cls, component: Any) -> Self:
        """Read the traits of `component`."""
        return cls(component, *(getattr(component, f.name, f.default) for f in dataclasses.fields(cls)[1:]))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (self.component,)  # not every method can be pickled alone

    @property
    def is_built_in(self) -> bool:
        """Whether it is a built-in component, and no subclass of one.

        These never draw from the global generators or write to an image, so the loader neither seeds nor
        copies for them. No result depends on it.
        """
        return type(self.component) in BUILT_IN


@dataclass(frozen=True, eq=False)
class DatasetTraits(Traits):
    """What a dataset may have beside its records."""

    metadata: Metadata = Metadata()  # noqa: RUF009 (it is frozen)
    default_sampler: str | None = None
    fingerprint: Callable[[], Any] | None = None
    shard_sizes: Callable[[], ArrayLike | None] | None = None
    """Gives the lengths of the runs of consecutive records that are stored together."""
    shard_ids: Callable[[], ArrayLike | None] | None = None
    """Gives each record's shard, where shards are not such runs."""
    shards_per_run: float = 1
    """For packed rows, of which a shard is a run of stored shards: how many of those, on average."""
    make_room_for_shards: Callable[[str, int], None] | None = None
    """For a format that reads its shards whole: takes a task, and how many a rank reads at a time for it."""
    former_key: Callable[[int], str] | None = None
    """Gives the key that the first release gave the record at an index, where that was another."""

    def __post_init__(self) -> None:
        if not isinstance(self.metadata, Metadata):  # a user's class may mean something else by the name
            object.__setattr__(self, "metadata", DatasetTraits.metadata)

    def has_shards(self) -> bool:
        """Whether it names any."""
        return self.sizes_of_shards() is not None or _as_array(self.shard_ids) is not None

    def sizes_of_shards(self) -> NDArray[np.int64] | None:
        """The lengths of the shards, or None unless they are known to be consecutive runs."""
        return _as_array(self.shard_sizes)

    def shard_of_each(self) -> NDArray[np.int64] | None:
        """The shard of each record, or None for a dataset without shards."""
        sizes = self.sizes_of_shards()
        return _as_array(self.shard_ids) if sizes is None else np.repeat(np.arange(len(sizes)), sizes)


@dataclass(frozen=True, eq=False)
class SamplerTraits(Traits):
    """What a sampler may have beside `order`."""

    fingerprint: Callable[[], str] | None = None
    depends_on_topology: bool = False
    stream_key: Any = ...
    """Unless it lacks this attribute, the loader sets it to the key of the task's stream before each pass."""
    drawn_spans: Sequence[range] | None = None
    """The only indices that it draws, if it leaves whole datasets of a list out."""
    passes_of_rows: Callable[[int, NDArray[np.int64]], NDArray[np.int64]] | None = None
    """Takes a pass and positions in it, and gives for each the pass to fill its packed row for."""
    lane_count: int | None = None
    """If it takes `LANES`: the number of equal parts of a global batch that each have their own shards."""
    shards_per_lane: int = 0
    """How many shards of one dataset a lane reads at a time, if it keeps to a few."""


@dataclass(frozen=True, eq=False)
class TransformTraits(Traits):
    """What a transform may have beside `__call__`."""

    for_test: Callable[[], Transform | None] | None = None


@dataclass(frozen=True, eq=False)
class TaskTraits(Traits):
    """What a task may have beside `encode` and `collate`."""

    requires: Sequence[str] = ()
    uses_pixels: bool = True
    uses_boxes: bool = True
    """If not, boxes that do not fit their image cost it no sample."""
    single_image: bool = False
    """Whether it takes at most one image or clip per record, even if it does not require `image`."""
    keeps_frames: bool = False
    """Whether it gets all frames of a clip where no `SampleFrames` chooses some."""
    keeps_stills: bool = False
    """Whether an image stays an image beside videos, and under `SampleFrames`."""
    stacks_images: bool = True
    """Whether the loader adds `images` and their sizes to its batches."""
    size_divisor: int = 0
    finish: Callable[[Batch], Batch] | None = None
    for_prediction: Callable[[], Any] | None = None
    """Gives its form for a predictor's records, which need no annotations."""
    within: Callable[[int], Any] | None = None
    """Gives its form for packed rows of so many tokens."""
    count_tokens: Callable[[Sample, Any], int] | None = None
    """Like `encode`, but takes a sample with blank pixels, and gives the most tokens that it can have."""
    sizes_matter: Callable[[], bool] | None = None
    """Tells whether that count depends on the sizes of the images."""
    options_for_texts: Callable[[list[str]], Mapping[str, Any]] | None = None
    """Gives the options of `TYPE` that hold a predictor's texts, which otherwise go into the records."""
    classes_in_data: Sequence[str] = ()
    """What its data calls the classes, for a run to save if the metadata does not say."""
    default_head: Any = None
    default_evaluator: Any = None
    text: Any = None
    """The `TextEncoder` of a built-in task on text."""
    generate: Mapping[str, Any] | None = None
    """Arguments of generation, as transformers spells them."""
    tokenizer: Any = None
    task: Any = None
    dataset: Any = None
    labels: Any = None
    """These four are what else a built-in task may call, and so where it may run others' code."""
    mode: str = "PredCls"
    """What a scene-graph task gives the model."""

    @property
    def takes_single(self) -> bool:
        """Whether it gets at most one image or clip per record."""
        return self.uses_pixels and (self.single_image or "image" in self.requires)

    @property
    def takes_lists(self) -> bool:
        """Whether it gets any number of them."""
        return self.uses_pixels and not self.takes_single


@dataclass(frozen=True, eq=False)
class TokenizerTraits(Traits):
    """What a tokenizer may have beside its contract."""

    sep_token: str | None = None
    unk_id: int | None = None
    spell_token: Callable[[int], str] | None = None
    """Gives the text of any one id, special or blank."""


@dataclass(frozen=True, eq=False)
class ModelTraits(Traits):
    """What a model may have beside `forward` and `predict`."""

    default_processor: Callable[[Any], Mapping[str, Any]] | None = None
    """Of its class: takes the config, and gives the options of the `PROCESSOR` that the model needs."""
    published_checksums: Mapping[str, str] | None = None
    """A checksum of each parameter that it loads by itself, by name. Checkpoints omit the frozen ones."""
    new_weights: Collection[str] = ()
    """The parameters beside those that start at random, and so must not be scored without a checkpoint."""
    weight_settings: Mapping[str, Any] | None = None
    """What the meaning of its trained weights depends on, by name. A checkpoint keeps that to compare."""
    check_passed_over: Callable[[Collection[str]], None] | None = None
    """Takes the names of a checkpoint's weights that do not fit, and raises if it cannot do without them."""
    skippable_parameters: Callable[[], Collection[Any]] | None = None
    """Gives those of the layers that ranks may run unequally often, which FSDP must not gather one by one."""
    export_pretrained: Callable[[Path, bool], str] | None = None
    """Takes a folder and whether to merge adapters, writes what `from_pretrained` loads, and says what."""


@dataclass(frozen=True, eq=False)
class EvaluatorTraits(Traits):
    """What an evaluator may have beside its contract."""

    describe: Callable[[Batch, Any, Any], Sequence[dict[str, Any]]] | None = None
    """Takes a batch, the model's outputs and a `BuildContext` whose `dataset` is the batch's records.
    Gives a predictor's result for each."""


@dataclass(frozen=True, eq=False)
class MixerTraits(Traits):
    """What a mixer may have beside `weights`."""

    tasks: Collection[str] | None = None
    """All those that it ever gives a step, so that no other is built."""
    shuffled: bool = True
    next_change: Callable[[int], float | None] | None = None
    observe: Callable[[int, str, float], None] | None = None
    state_dict: Callable[[], Any] | None = None
    load_state_dict: Callable[[Mapping[str, Any]], None] | None = None


@dataclass(frozen=True, eq=False)
class LoaderTraits(Traits):
    """What a user's own loader, or a sampler or dataset inside it, may have."""

    state_dict: Callable[[], Any] | None = None
    load_state_dict: Callable[[Any], None] | None = None
    set_epoch: Callable[[int], None] | None = None
    epoch: Any = ...
    generator: Any = None
    batch_sampler: Any = None
    sampler: Any = None
    dataset: Any = None


def _as_array(method: Callable[[], ArrayLike | None] | None) -> NDArray[np.int64] | None:
    values = method() if method else None
    return None if values is None else np.asarray(values, dtype=np.int64)
