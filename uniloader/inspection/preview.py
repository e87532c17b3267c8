"""The page that shows what a config will feed the model."""

from collections.abc import Iterator
from typing import Any

from uniloader.config import CfgNode
from uniloader.datasets.base import spread_indices
from uniloader.engine.solver import with_run_length
from uniloader.inspection.page.batches import batch_view
from uniloader.inspection.page.markup import Html, Section, document, notices, table, tag
from uniloader.inspection.page.plots import histogram, share_plot
from uniloader.inspection.rebuild import Rebuilder, Rebuilt
from uniloader.loader import build_train_loader
from uniloader.loader.pipeline.collate import Job
from uniloader.loader.run_setup import TaskSetup
from uniloader.structures import Record
from uniloader.utils.errors import ConfigError
from uniloader.utils.global_rng import preserved_globals

_PLOTTED_STEPS = 240
_MEASURED_RECORDS = 500


def preview_page(cfg: CfgNode, source: str, batches: int = 1, samples: int = 8) -> str:
    """The first `samples` of each task's first `batches`, as a lone rank gets them."""
    if min(batches, samples) < 1:
        raise ConfigError(f"cannot show {samples} samples of {batches} batches. Ask for 1 or more of each.")
    if not cfg.TASKS:
        raise ConfigError(f"{cfg.place('TASKS')}: the config has no task. Add one, with a TYPE and data.")
    shared: dict[Any, Any] = {}
    setups = {name: TaskSetup(cfg, name, shared=shared) for name in cfg.TASKS}
    trains = any(setup.cfg.TRAIN and setup.cfg.WEIGHT > 0 for setup in setups.values())
    trained, lead = _mixture(cfg, setups) if trains else ([], [])
    sections, lengths = [], []
    for title, rebuilder, shown in _first_batches(setups, trained, shared, batches, samples):
        views = [batch_view(rebuilt, heading, samples) for heading, rebuilt in shown.items()]
        sections.append(Section(title, _described(rebuilder.setup), views))
        if any("input_ids" in rebuilt.batch for rebuilt in shown.values()):
            lengths.append(_text_lengths(title, rebuilder))
    if any(lengths):
        about = "tokens per stored text, before any text transform"
        sections.append(Section("Text lengths", about, [tag("div", lengths, class_="plots")]))
    return document("Preview", source, lead, sections)


def _first_batches(
    setups: dict[str, TaskSetup], trained: list[str], shared: dict[Any, Any], batches: int, samples: int
) -> Iterator[tuple[str, Rebuilder, dict[str, Rebuilt]]]:
    """Of each task that trains, and of each test set of the others."""
    for name, setup in setups.items():
        if name in trained:
            rebuilder = Rebuilder(setup)
            jobs = (Job(name, number, setup.root_cfg.SEED) for number in range(batches))
            yield name, rebuilder, {f"Batch {job.number}": rebuilder.training_batch(job, {}) for job in jobs}
            continue
        for split in setup.cfg.TEST:
            rebuilder = Rebuilder(TaskSetup(setup.root_cfg, name, split, shared=shared))
            yield f"{name}/{split}", rebuilder, {"First records": rebuilder.first_records(samples)}


def _mixture(cfg: CfgNode, setups: dict[str, TaskSetup]) -> tuple[list[str], list[Html | None]]:
    """The tasks that train, and their plan as a table and a plot."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.DATALOADER.NUM_WORKERS = 0
    with build_train_loader(cfg, rank=0, world_size=1) as loader:
        steps = max(1, with_run_length(cfg, loader).SOLVER.MAX_ITER)
        plotted = spread_indices(steps, _PLOTTED_STEPS)
        shares: dict[str, list[float]] = {name: [] for name in loader.datasets}
        for step in plotted:
            loader.seek(step + 1)
            for name, figures in (progress := loader.progress()).items():
                shares[name].append(figures["asked_share"])
    rows = [
        [
            name,
            f"{len(setups[name].dataset):,}",
            f"{setups[name].batch_size:,}",
            f"{figures['delivered_share']:.1%}",
            f"{figures['passes']:,.2f}",
        ]
        for name, figures in progress.items()
    ]
    plan = table(["Task", "Records", "Batch", "Share of steps", "Passes"], rows)
    mixer = cfg.DATALOADER.component("MIXER").NAME
    panels = [
        tag("figure", tag("figcaption", f"{steps:,} steps, by {mixer}"), plan),
        share_plot("Mixture over the run, % of steps", plotted, shares),
    ]
    warnings = ["The shares will follow the losses; these are the first."] if mixer == "LossMixer" else []
    return list(shares), [tag("div", panels, class_="plots"), notices(warnings)]


def _described(setup: TaskSetup) -> str:
    parts = [
        f"{type(setup.task).__name__} on {type(setup.dataset).__name__}",
        "evaluation only" if setup.split else "",
        " → ".join(type(transform).__name__ for transform in setup.transforms),
    ]
    return " · ".join(filter(None, parts))


def _text_lengths(name: str, rebuilder: Rebuilder) -> Html | None:
    setup, tokenizer = rebuilder.setup, rebuilder.setup.tokenizer
    with preserved_globals():
        results = [
            rebuilder.pipeline.record(i, 0) for i in spread_indices(len(setup.dataset), _MEASURED_RECORDS)
        ]
    records = [result for result in results if isinstance(result, Record)]
    texts = [
        text for record in records for text in ([record.question] if record.question else record.captions)
    ]
    frame = len(tokenizer.prefix_ids) + len(tokenizer.suffix_ids)
    lengths = [frame + len(tokenizer.tokenize(text)[0]) for text in texts]
    if not lengths:
        return None
    title = f"{name}, {len(records):,} records"
    if limit := getattr(getattr(setup.task, "text", None), "max_length", None):
        title += (
            f": {sum(length > limit for length in lengths) / len(lengths):.1%} of texts are cut at {limit}"
        )
    return histogram(title, lengths, limit)
