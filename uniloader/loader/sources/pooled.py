"""The batches of a config's tasks, from the shared worker pool."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from uniloader.config import CfgNode
from uniloader.config.components import located
from uniloader.config.tasks import require_at_least
from uniloader.loader.assembly import assemble, build_stream
from uniloader.loader.pipeline.collate import SURVEY, Job
from uniloader.loader.pipeline.device import Buffers
from uniloader.loader.pipeline.fingerprint import same_data
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.sources.bad_samples import LEDGER_NAME, Ledger
from uniloader.loader.sources.base import BatchSource, refuse_late_process_group
from uniloader.loader.workers.pool import WorkerPool
from uniloader.structures import Batch
from uniloader.utils import paths
from uniloader.utils.errors import DataError
from uniloader.utils.topology import Topology

logger = logging.getLogger(__name__)


class PooledSource(BatchSource):
    """`assumed_alone` says that the topology was a guess, which a later process group may prove wrong."""

    def __init__(
        self,
        cfg: CfgNode,
        setups: Mapping[str, TaskSetup],
        topology: Topology,
        device: torch.device,
        assumed_alone: bool,
    ) -> None:
        self.tasks = list(setups)
        self.datasets = {name: setup.dataset for name, setup in setups.items()}
        self.streams, self.finishers, buffers = {}, {}, Buffers()
        for name, setup in setups.items():
            pipeline, self.finishers[name] = assemble(setup, device, buffers)
            self.streams[name] = build_stream(setup, pipeline)
        self._topology, self._assumed_alone = topology, assumed_alone
        self._accept_changes = cfg.DATALOADER.ACCEPT_CHANGED_DATA
        limit = require_at_least(cfg.DATALOADER, "MAX_FAILURE_RATE", 0)
        self._ledger = Ledger(Path(paths.absolute(cfg.OUTPUT_DIR), LEDGER_NAME), limit, topology.rank)
        self.pool = WorkerPool(cfg, self.streams, topology.rank)
        self._fingerprints = {}
        with ExitStack() as on_failure:
            on_failure.callback(self.pool.close)
            for name, setup in setups.items():
                with located(setup.data_place):
                    self._fingerprints[name] = self.pool.fetch(Job(name, SURVEY)).batch
                self.pool.blamed[name].update(self._ledger.recall(name, self._fingerprints[name]))
            on_failure.pop_all()

    def batch(self, job: Job, upcoming: Iterable[Job]) -> Batch:
        if self._assumed_alone:
            refuse_late_process_group()
        parcel = self.pool.fetch(job, upcoming)
        self._ledger.note(job, len(parcel.sample_keys), parcel.faults, self._fingerprints[job.task])
        return self.finishers[job.task](parcel)

    def batches_per_pass(self, task: str) -> int:
        return self.streams[task].batches_per_pass

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, stream in self.streams.items():
            state[name] = {"data": self._fingerprints[name], "batch_size": stream.batch_size}
            state[name]["batches_per_pass"] = stream.batches_per_pass
            state[name]["sampler"] = _describe(stream.sampler)
            if getattr(stream.sampler, "depends_on_topology", False):
                state[name]["topology"] = [self._topology.world_size, self._topology.local_size]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, current in self.state_dict().items():
            saved = state.get(name, current)
            changes = [
                f"its {key.replace('_', ' ')} was {saved.get(key)} and is now {current[key]}"
                for key in ("batch_size", "sampler", "batches_per_pass", "topology")
                if saved.get(key) != current.get(key) and key in current
            ]
            if "data" not in saved or not same_data(saved["data"], current["data"]):
                changes.insert(0, "its data has changed")
            if changes and not self._accept_changes:
                raise DataError(
                    f"task {name} cannot go on exactly where the state was saved: {changes[0]}. "
                    "Undo that, or set DATALOADER.ACCEPT_CHANGED_DATA true to go on in another order."
                )
            if changes:
                logger.warning("Task %s goes on in another order: %s.", name, changes[0])

    def close(self) -> None:
        self.pool.close()


def _describe(sampler: Any) -> str:
    name = type(sampler).__name__
    return f"{name} ({sampler.fingerprint()})" if hasattr(sampler, "fingerprint") else name
