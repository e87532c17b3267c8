"""What a run hands to the components that it builds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from uniloader.config.node import CfgNode
from uniloader.utils.errors import suggest
from uniloader.utils.topology import Topology

_OF_A_TASK = {
    *("root_cfg", "stage", "topology", "stream_key", "batch_size", "tokenizer", "metadata"),
    *("dataset", "train_dataset", "task", "task_name", "task_transforms"),
}
CONTEXT = {
    "DATASETS": {"root_cfg", "stage", "topology", "batch_size", "tokenizer"},
    "SAMPLERS": _OF_A_TASK,
    "TRANSFORMS": _OF_A_TASK,
    "TOKENIZERS": {"root_cfg"},
    "TASKS": _OF_A_TASK - {"task"},
    "MIXERS": {"root_cfg", "stage", "topology", "task_weights", "task_sizes"},
    "CACHES": _OF_A_TASK | {"sizing"},
    "MODELS": {"root_cfg"},
    "HEADS": _OF_A_TASK | {"encoders"},
    "EVALUATORS": _OF_A_TASK | {"output_dir"},
}
"""For each kind, the parameters that a run fills in by name, and that are therefore no options.

The table is closed: a new name would capture the option of some user's component. Whatever else a context
holds is reached through `BuildContext`.
"""
CONTEXT_NAMES = frozenset().union(*CONTEXT.values())


@dataclass(frozen=True)
class Lazy:
    """A context value that is costly, and so is made only for a component that asks for it."""

    make: Callable[[], Any]


class BuildContext:
    """All that a run can tell a component. A parameter with this annotation receives it, whatever its name.

    It has an attribute for each context name of the component's kind, such as `stage` or `tokenizer`, and
    builds the costly ones on first use. Read what you need in the constructor, and do not keep the context.
    """

    root_cfg: CfgNode
    """The whole config."""
    stage: str
    """`"train"` or `"test"`."""
    topology: Topology
    """The `rank`, `world_size` and `local_size`."""
    in_worker: Callable[..., Any]
    """For datasets and the parts of a task: `in_worker(function, *args)` calls the function in a worker, and
    returns its result. Read records that way, so that the files they open are not inherited by a fork."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.__dict__["_values"] = values

    def __getattr__(self, name: str) -> Any:
        if name not in (values := self.__dict__.get("_values", {})):
            raise AttributeError(f"this component's context has no {name}. {suggest(name, values)}")
        return value.make() if isinstance(value := values[name], Lazy) else value

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name}: a BuildContext is read-only.")
