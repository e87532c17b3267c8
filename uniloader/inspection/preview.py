"""The page that shows what a config will feed the model."""

from collections.abc import Iterator

from uniloader.config import CfgNode
from uniloader.config.tasks import task_configs
from uniloader.datasets.base import spread_indices
from uniloader.engine.solver import with_run_length
from uniloader.inspection.page.batches import batch_view
from uniloader.inspection.page.markup import Html, Section, document, notices, table, tag
from uniloader.inspection.page.plots import histogram, share_plot
from uniloader.inspection.rebuild import Rebuilder, Rebuilt
from uniloader.loader.build import build_train_parts, training_tasks
from uniloader.loader.run_setup import RunSetup, TaskSetup
from uniloader.loader.sources.base import BatchRequest
from uniloader.tasks.processed.base import ProcessedTask
from uniloader.text.encoding import TextEncoder, characters_for
from uniloader.utils.errors import ConfigError

_PLOTTED_STEPS = 240
_MEASURED_TOKENS = 1024
_MEASURED_RECORDS = 500


def preview_page(cfg: CfgNode, source: str, batches: int = 1, samples: int = 8) -> str:
    """Return the HTML page of the first `samples` of each task's first `batches`, on a lone rank."""
    if min(batches, samples) < 1:
        raise ConfigError(f"cannot show {samples} samples of {batches} batches. Ask for 1 or more of each.")
    run = RunSetup(cfg)
    setups = {name: run.task(name) for name in task_configs(cfg)}
    trained, lead = _mixture(cfg, setups) if training_tasks(run)[0] else ([], [])
    sections, lengths = [], []
    for title, rebuilder, shown in _first_batches(setups, trained, cfg.SEED, batches, samples):
        views = [batch_view(rebuilt, heading, samples) for heading, rebuilt in shown.items()]
        sections.append(Section(title, _described(rebuilder.setup), views))
        has_text = isinstance(task := rebuilder.setup.task, ProcessedTask) and "captions" in task.requires
        if has_text or any("input_ids" in rebuilt.batch for rebuilt in shown.values()):
            lengths.append(_text_lengths(title, rebuilder))
    if any(lengths):
        about = "tokens per stored text, before any text transform"
        sections.append(Section("Text lengths", about, [tag("div", lengths, class_="plots")]))
    return document("Preview", source, lead, sections)


def _first_batches(
    setups: dict[str, TaskSetup], trained: list[str], seed: int, batches: int, samples: int
) -> Iterator[tuple[str, Rebuilder, dict[str, Rebuilt]]]:
    """Yield (title, rebuilder, batches) for each task that trains, and each test set of the others."""
    for name, setup in setups.items():
        if name in trained:
            rebuilder = Rebuilder(setup)
            first = {n: rebuilder.training_batch(BatchRequest(name, n, seed), {}) for n in range(batches)}
            yield name, rebuilder, {f"Batch {number}": rebuilt for number, rebuilt in first.items()}
            continue
        for split in setup.splits:
            rebuilder = Rebuilder(setup.run.task(name, split))
            yield f"{name}/{split}", rebuilder, {"First records": rebuilder.first_records(samples)}


def _mixture(cfg: CfgNode, setups: dict[str, TaskSetup]) -> tuple[list[str], list[Html | None]]:
    """The tasks that train, and their plan as a table and a plot."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.DATALOADER.NUM_WORKERS = 0
    loader, _, mixer = build_train_parts(cfg, 0, 1, "cpu")
    with loader:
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
    mixer_name = cfg.DATALOADER.component("MIXER").NAME
    panels = [
        tag("figure", tag("figcaption", f"{steps:,} steps, by {mixer_name}"), plan),
        share_plot("Mixture over the run, % of steps", plotted, shares),
    ]
    warnings = ["The shares will follow the losses; these are the first."] if mixer.observe else []
    return list(shares), [tag("div", panels, class_="plots"), notices(warnings)]


def _described(setup: TaskSetup) -> str:
    kind, steps = type(task := setup.task).__name__, list(setup.transforms)
    if isinstance(task, ProcessedTask):
        kind, steps = task.objective, [*steps, task.processor.processor]
    parts = [
        f"{kind} on {type(setup.dataset).__name__}",
        "evaluation only" if setup.split else "",
        " → ".join(type(step).__name__ for step in steps),
    ]
    return " · ".join(filter(None, parts))


def _text_lengths(name: str, rebuilder: Rebuilder) -> Html | None:
    setup, tokenizer = rebuilder.setup, rebuilder.setup.tokenizer
    records = rebuilder.records(spread_indices(len(setup.dataset), _MEASURED_RECORDS))
    texts = [
        text for record in records for text in ([record.question] if record.question else record.captions)
    ]
    frame = len(tokenizer.prefix_ids) + len(tokenizer.suffix_ids)
    lengths = [frame + len(tokenizer.tokenize(text[: characters_for(_MEASURED_TOKENS)])[0]) for text in texts]
    if not lengths:
        return None
    title = f"{name}, {len(records):,} records"
    if limit := setup.traits.text.max_length if isinstance(setup.traits.text, TextEncoder) else None:
        cut = sum(length > limit for length in lengths)
        title += f": {cut / len(lengths):.1%} of texts are cut at {limit}"
    return histogram(title, lengths, limit)
