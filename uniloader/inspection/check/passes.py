"""How often a run goes through each of a task's datasets."""

import bisect
import itertools
from collections.abc import Mapping

import numpy as np

from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.schedule.row_plan import RowPlan
from uniloader.loader.schedule.rows import RowSchedule
from uniloader.samplers import LengthGroupSampler, MixtureSampler
from uniloader.structures.contracts import members_of


def passes_of_parts(setup: TaskSetup, schedule: RowSchedule, batches: int) -> list[float]:
    """Return the passes that so many `batches` make over each of the setup's `parts`."""
    ends = [*itertools.accumulate(len(part.dataset) for part in setup.parts)]
    rows = np.diff([_rows_before(end, schedule.plan) for end in (0, *ends)])
    drawn, spec = batches * schedule.batch_size, setup.cfg.SAMPLER
    is_mixing = isinstance(schedule.sampler.component, MixtureSampler | LengthGroupSampler)
    if not (is_mixing and isinstance(spec, Mapping) and spec.get("WEIGHTS")):
        return [drawn / int(rows.sum())] * len(rows)
    # A weight is that of a member of the list, which may be a list itself.
    weights = np.array(spec["WEIGHTS"], float)
    members = np.searchsorted(np.cumsum([*map(len, members_of(setup.dataset))]), ends)
    rows_of_members = np.bincount(members, rows, len(weights))
    return (drawn * weights / weights.sum() / np.maximum(rows_of_members, 1))[members].tolist()


def _rows_before(record: int, plan: RowPlan | None) -> int:
    """How many rows the datasets before the one that starts at `record` have."""
    if plan is None:
        return record
    return bisect.bisect_left(range(len(plan)), record, key=lambda row: plan.records_of(range(row)).stop)
