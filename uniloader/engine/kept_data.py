"""What a run keeps of its training data, which is enough to build its model again."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from uniloader.config import CfgNode
from uniloader.config.components import located
from uniloader.config.tasks import task_config
from uniloader.engine import startup
from uniloader.engine.reporting import history
from uniloader.io.parsing.json_files import field, read_json
from uniloader.loader.run_setup import RunSetup
from uniloader.structures import Dataset, Metadata
from uniloader.structures.contracts import Wrapper
from uniloader.structures.traits import DatasetTraits
from uniloader.utils import paths
from uniloader.utils.errors import DataError

_NAMES = ("class_names", "predicate_names", "attribute_names")


def without_training_data(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` whose `TRAIN` sets have the names that the run of its weights has saved.

    The data itself is opened only if a component reads its records. So it need not be there, and a class
    that was added to it since shifts no name. Weights that lie in no run's folder need the data.
    """
    weights = cfg.MODEL.get("WEIGHTS")
    folder = Path(paths.absolute(weights)).parent if weights else startup.output_dir(cfg)
    copy = cfg.clone()
    copy.defrost()
    copy.EXCLUDE, copy.DATALOADER.NUM_WORKERS = None, 0
    with_data, has_trained = copy.clone(), bool(history.attempt_folders(folder))
    for name in cfg.TASKS:
        task, file = task_config(cfg, name), startup.vocabulary_file(folder, name)
        if file.exists() or (has_trained and task.TRAIN and task.WEIGHT):
            with located(cfg.TASKS.place(name)):
                names = _read_names(str(file)) if file.exists() else {}
            copy.TASKS[name].TRAIN = KeptData(with_data, name, names)
    copy.freeze()
    return copy


def _read_names(file: str) -> dict[str, tuple[str, ...]]:
    """As they were saved. `Vocabulary.load` would refuse the lists of some users' datasets."""
    document = read_json(file)
    if (version := field(document, "version", int, file)) > startup.VOCABULARY_VERSION:
        raise DataError(f"{file} has the later version {version}. Upgrade uniloader.")
    return {kind: tuple(field(document, kind, list, file, [])) for kind in _NAMES}


class KeptData(Wrapper):
    """Stands in for a task's training data, with the `names` of its ids. It opens the data on demand."""

    def __init__(self, cfg: CfgNode, task: str, names: Mapping[str, Any]) -> None:
        self._cfg, self._task = cfg, task
        self.metadata = Metadata(**names, extra=_Extra(self))

    @cached_property
    def data(self) -> Dataset:
        """The dataset itself."""
        return RunSetup(self._cfg).task(self._task, for_model=True).dataset

    def __len__(self) -> int:
        return len(self.data)

    def locate(self, index: int) -> tuple[Dataset, int]:
        return self.data, index


class _Extra(Mapping[str, Any]):
    """The `extra` of the data's own metadata, which no run saves."""

    def __init__(self, kept: KeptData) -> None:
        self._kept = kept

    def __getitem__(self, key: str) -> Any:
        return DatasetTraits.of(self._kept.data).metadata.extra[key]

    def __iter__(self) -> Any:
        return iter(DatasetTraits.of(self._kept.data).metadata.extra)

    def __len__(self) -> int:
        return sum(1 for _ in self)
