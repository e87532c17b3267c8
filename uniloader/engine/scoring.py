"""Scoring a model on test sets."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uniloader.engine.distributed.parallel import current_device, ready_to_evaluate, unwrapped
from uniloader.engine.distributed.preemption import stop_if_asked
from uniloader.engine.reporting.terminal import Results, log_results
from uniloader.evaluation import inference_on_dataset
from uniloader.loader import move_to_device
from uniloader.loader.evaluation_loader import EvaluationLoader
from uniloader.structures import Evaluator
from uniloader.utils import comm
from uniloader.utils.atomic import write_text
from uniloader.utils.errors import ConfigError
from uniloader.utils.global_rng import preserved_globals
from uniloader.utils.trees import leaves

Evaluators = Mapping[str, Evaluator] | Sequence[Evaluator] | Evaluator | None


def score_test_sets(
    model: Any,
    test_sets: Sequence[tuple[str, str]],
    evaluators: Evaluators,
    build_loader: Callable[[str, str], Any],
    build_evaluator: Callable[[str, str], Evaluator],
    output_dir: Path,
) -> Results:
    """Score `model` on each (task, split), write `results.json`, and return the results on every rank.

    The two builders take a task and a split. An evaluator is built only where `evaluators` has none.
    """
    given = _by_name(evaluators, [f"{task}/{split}" for task, split in test_sets])
    results: dict[str, dict[str, Any]] = {}
    with preserved_globals(with_gpu=True), ready_to_evaluate(unwrapped(model)):
        for task, split in test_sets:
            loader, name = build_loader(task, split), f"{task}/{split}"
            evaluator = given[name] if name in given else build_evaluator(task, split)
            scores = {}
            for keys, value in leaves(inference_on_dataset(model, _Batches(loader, task), evaluator) or {}):
                # Metrics in groups, as in detectron2, become group/metric, unless the group is the task.
                scores["/".join([*(group for group in keys[:-1] if group != task), keys[-1]])] = float(value)
            if skipped := sum(comm.all_gather(len(getattr(loader, "skipped", ())))):
                scores["skipped_samples"] = skipped
            results.setdefault(task, {})[split] = scores
    if comm.is_main_process():
        write_text(output_dir / "results.json", json.dumps(results, indent=2) + "\n")
        log_results(results)
    return comm.broadcast(results)


def _by_name(evaluators: Evaluators, names: list[str]) -> Mapping[str, Evaluator]:
    if evaluators is None or isinstance(evaluators, Mapping):
        return evaluators or {}
    listed = evaluators if isinstance(evaluators, Sequence) else [evaluators]
    if len(listed) != len(names):
        raise ConfigError(f"Got {len(listed)} evaluators for the test sets {names}. Give one for each.")
    return dict(zip(names, listed, strict=True))


class _Batches:
    """A test loader's batches on the device. It heeds a stop signal, as scoring may outlast the notice."""

    def __init__(self, loader: Any, task_name: str) -> None:
        self._loader, self.task_name = loader, task_name

    def __iter__(self) -> Iterator[Any]:
        device = current_device()
        for batch in self._loader:
            if isinstance(self._loader, EvaluationLoader):  # only there do all ranks have as many batches
                stop_if_asked()
            yield batch if device.type == "cpu" else move_to_device(batch, device)
