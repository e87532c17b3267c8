"""Doing ahead of a run what its start would do: indexing the datasets, and measuring their lengths."""

from collections.abc import Iterator, Sequence

from uniloader.config import CfgNode
from uniloader.config.tasks import task_configs
from uniloader.inspection.caches import chosen_tasks
from uniloader.loader.build import build_stream, training_tasks
from uniloader.loader.run_setup import RunSetup


def build_indexes(cfg: CfgNode, tasks: Sequence[str] = (), anew: bool = False) -> Iterator[str]:
    """Yield a line on each of the `tasks`' sets of data, once it is done. `anew` ignores cached lengths."""
    run = RunSetup(cfg)
    task_configs(cfg)
    with run.active():
        trained = training_tasks(run)[0]
        for name in chosen_tasks(cfg, tasks):
            if setup := trained.get(name):
                stream, line = build_stream(setup, anew), f"{name}/train: {len(setup.dataset):,} records"
                if plan := stream.schedule.plan:
                    line += f" in {plan}"
                if faults := stream.lengths and stream.lengths.faults:
                    line += f". {len(faults):,} cannot be measured. First, {faults[0].error.rstrip('.')}"
                yield f"{line}."
            for split in run.task(name).splits:
                yield f"{name}/{split}: {len(run.task(name, split).dataset):,} records."
