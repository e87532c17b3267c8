"""A whole check, from a config to its report."""

import tempfile
from collections.abc import Sequence
from typing import Any

from uniloader.config import CfgNode
from uniloader.datasets.wrappers.exclusion import Excluding, exclusion_files, write_exclusions
from uniloader.inspection.check.dry_run import DryRun
from uniloader.inspection.check.leaks import LeakSearch
from uniloader.inspection.check.report import Report
from uniloader.inspection.check.scan import Tally, sample_of, scan
from uniloader.inspection.check.sources import Source, open_sources
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.workers.pool import PoolOptions
from uniloader.utils import paths
from uniloader.utils.errors import ConfigError


def check(
    cfg: CfgNode,
    *,
    read_all: bool = False,
    with_model: bool = True,
    leaks: bool = False,
    exclusions: str | None = None,
    ranks_per_machine: int = 1,
    machines: int = 1,
) -> Report:
    """Check a config and its data, and return the report. It writes only caches and exclusions.

    Args:
        cfg: The config to check.
        read_all: Read every record, and not a sample of each dataset.
        with_model: Also take a batch of each task and test set through the model.
        leaks: Read every record, and look for test images in the training data.
        exclusions: Where to write the leaks; by default `exclusions.json` in `OUTPUT_DIR`.
        ranks_per_machine, machines: The size of the run to plan for.
    """
    with tempfile.TemporaryDirectory(prefix="uniloader-check-") as scratch:
        own = cfg.clone()
        own.defrost()
        own.OUTPUT_DIR, own.TEST.SKIP_BAD_SAMPLES = scratch, True
        own.freeze()
        run = RunSetup(own)
        sources, unopened = open_sources(run)
        dry_run = DryRun(own, with_model, ranks_per_machine, machines)
        if not unopened:
            dry_run.run()
        report = Report([*unopened], dry_run.plan)
        search = LeakSearch() if leaks else None
        _read_records(run.pool_options, cfg.SEED, sources, read_all or leaks, search, report)
    explained = {(task, finding.key) for finding in report.findings for task in finding.tasks}
    report.findings += [
        finding
        for finding in dry_run.findings
        if finding.kind != "bad_sample" or (finding.tasks[0], finding.key) not in explained
    ]
    if search is not None:
        report.findings += search.findings
        path = paths.absolute(exclusions or paths.join(cfg.OUTPUT_DIR, "exclusions.json"))
        # A search that missed a dataset would drop that one's exclusions from the file.
        if not unopened and (search.findings or exclusions or path in exclusion_files(cfg)):
            try:
                write_exclusions(path, search.exclusions(sources))
            except OSError as error:
                raise ConfigError(f"cannot write {path} ({error}). Choose another --exclusions.") from error
            report.exclusions = path
    return report


def _read_records(
    options: PoolOptions,
    seed: int,
    sources: list[Source],
    read_all: bool,
    search: LeakSearch | None,
    report: Report,
) -> None:
    wanted: dict[Source, Sequence[int]] = {
        source: range(len(source.dataset)) if read_all else sample_of(source, seed) for source in sources
    }
    tallies = {source: Tally(source) for source in sources}
    for source, chunk in scan(options, wanted, signatures=search is not None):
        for seen in chunk:
            tallies[source].add(seen)
        if search is not None:
            search.add(source, chunk)
    if search is not None:
        search.conclude(lambda wanted: scan(options, wanted))
    for source in sorted(sources, key=lambda source: source.stage != "train"):
        tallies[source].conclude(options, report)
        report.datasets.append(_summary(source, len(wanted[source]), report.plan.get("tasks", {})))


def _summary(source: Source, read: int, planned: dict[str, Any]) -> dict[str, Any]:
    samples = [planned[task]["samples"] * share for task, share in source.readers if task in planned]
    return {
        "name": source.name,
        "stage": source.stage,
        "tasks": list(source.tasks),
        "records": len(source.dataset),
        "excluded": len(source.dataset.records) if isinstance(source.dataset, Excluding) else 0,
        "read": read,
        "passes": sum(samples) / max(len(source.dataset), 1) if samples and source.stage == "train" else None,
    }
