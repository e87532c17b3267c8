"""Scoring a model on the test sets of a config."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from uniloader.config import CfgNode
from uniloader.config.tasks import task_config
from uniloader.engine.distributed.parallel import current_device, ready_to_evaluate, unwrapped
from uniloader.engine.distributed.preemption import stop_if_asked
from uniloader.engine.distributed.random_state import preserved_random_state
from uniloader.engine.reporting.terminal import Results, log_results
from uniloader.engine.startup import output_dir
from uniloader.evaluation import inference_on_dataset
from uniloader.loader import move_to_device
from uniloader.loader.evaluation_loader import EvaluationLoader
from uniloader.structures import Evaluator
from uniloader.utils import comm
from uniloader.utils.atomic import write_text
from uniloader.utils.errors import ConfigError

Evaluators = Mapping[str, Evaluator] | Sequence[Evaluator] | Evaluator | None
Builder = Callable[[CfgNode, str, str], Any]


def all_test_sets(cfg: CfgNode) -> list[tuple[str, str]]:
    """Every (task, split)."""
    return [(task, split) for task in cfg.TASKS for split in task_config(cfg, task).TEST]


def score_test_sets(
    cfg: CfgNode, model: Any, evaluators: Evaluators, build_loader: Builder, build_evaluator: Builder
) -> Results:
    given = _by_test_set(cfg, evaluators)
    results: dict[str, dict[str, Any]] = {}
    with preserved_random_state(), ready_to_evaluate(unwrapped(model)):
        for task, split in all_test_sets(cfg):
            loader, name = build_loader(cfg, task, split), f"{task}/{split}"
            evaluator = given[name] if name in given else build_evaluator(cfg, task, split)
            scores = _flat(inference_on_dataset(model, _Batches(loader, task), evaluator) or {}, task)
            if skipped := sum(comm.all_gather(len(getattr(loader, "skipped", ())))):
                scores["skipped_samples"] = skipped
            results.setdefault(task, {})[split] = scores
    if comm.is_main_process():
        write_text(output_dir(cfg) / "results.json", json.dumps(results, indent=2) + "\n")
        log_results(results)
    return comm.broadcast(results)


def _by_test_set(cfg: CfgNode, evaluators: Evaluators) -> Mapping[str, Evaluator]:
    if evaluators is None or isinstance(evaluators, Mapping):
        return evaluators or {}
    listed = evaluators if isinstance(evaluators, Sequence) else [evaluators]
    names = [f"{task}/{split}" for task, split in all_test_sets(cfg)]
    if len(listed) != len(names):
        raise ConfigError(f"Got {len(listed)} evaluators for the test sets {names}. Give one for each.")
    return dict(zip(names, listed, strict=True))


def _flat(scores: Mapping[str, Any], task: str) -> dict[str, float]:
    """Metrics in groups, as in detectron2, become group/metric, unless the group is the task."""
    flat = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            prefix = "" if name == task else f"{name}/"
            flat.update({prefix + metric: score for metric, score in _flat(value, task).items()})
        else:
            flat[str(name)] = float(value)
    return flat


class _Batches:
    """A test loader's, on the device. A stop signal is heeded, as scoring could outlast the grace period."""

    def __init__(self, loader: Any, task_name: str) -> None:
        self._loader, self.task_name = loader, task_name

    def __iter__(self) -> Iterator[Any]:
        device = current_device()
        for batch in self._loader:
            if isinstance(self._loader, EvaluationLoader):  # only there do all ranks have as many batches
                stop_if_asked()
            yield batch if device.type == "cpu" else move_to_device(batch, device)
