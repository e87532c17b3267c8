"""A report as plain text and as JSON. Nothing that a dataset holds can drive the terminal."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from uniloader.inspection.check.findings import Finding, Report
from uniloader.utils import atomic
from uniloader.utils.credentials import redact, without_credentials
from uniloader.utils.errors import ConfigError, printable

_JSON_VERSION = 1
_SHOWN_PER_KIND = 500


def write_json(report: Report, path: str) -> None:
    document = {"version": _JSON_VERSION, **dataclasses.asdict(report)}
    for finding in document["findings"]:
        finding.update(finding.pop("details"))
    try:
        atomic.write_text(path, json.dumps(without_credentials(document), indent=1) + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error}). Choose another --json.") from error


def as_text(report: Report) -> str:
    sections = [_findings(report), _tasks(report.plan), _datasets(report), _truncation(report)]
    sections += [_memory(report.plan), _verdict(report)]
    texts = ("\n".join(map(_one_line, section)) for section in sections)
    return "\n\n".join(filter(None, texts))


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show the package's warnings as plain text, each once: a check builds a dataset several times."""
    shown: set[str] = set()

    class Handler(logging.StreamHandler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in shown:
                shown.add(record.getMessage())
                super().emit(record)

        def format(self, record: logging.LogRecord) -> str:
            return printable(redact(super().format(record)))

    handler, logger = Handler(), logging.getLogger("uniloader")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _one_line(text: str) -> str:
    return printable(redact(text)).replace("\n", "\\n")


def _findings(report: Report) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for finding in report.findings:
        counts[finding.kind] += 1
        if counts[finding.kind] <= _SHOWN_PER_KIND:
            yield _describe(finding)
    for kind, count in counts.items():
        if count > _SHOWN_PER_KIND:
            yield f"{kind}: {count - _SHOWN_PER_KIND:,} more. --json FILE writes them all."


def _describe(finding: Finding) -> str:
    holder = finding.dataset or (finding.tasks and f"task {', '.join(finding.tasks)}") or "the run"
    key = "" if finding.key is None else f", key {finding.key}"
    places = [place for place in (finding.file, finding.source) if place and place not in finding.message]
    return (
        f"{finding.kind}: {holder}{key}{' (' + '; '.join(places) + ')' if places else ''}: {finding.message}"
    )


def _tasks(plan: dict[str, Any]) -> Iterator[str]:
    if not plan:
        return
    note = " The shares are the first ones, and will follow the losses." if plan["follows_losses"] else ""
    yield f"The plan: {plan['steps']:,} steps on {plan['ranks']} rank(s).{note}"
    rows = [
        (name, f"{t['share']:.1%}", f"{t['steps']:,}", f"{t['batch_size']:,}", f"{t['passes']:,.2f}")
        for name, t in plan["tasks"].items()
    ]
    yield from _table(("task", "share", "steps", "batch", "passes"), rows)


def _datasets(report: Report) -> Iterator[str]:
    rows = [
        (
            d["name"],
            d["stage"],
            *(f"{d[count]:,}" for count in ("records", "excluded", "read")),
            "" if d["passes"] is None else f"{d['passes']:,.2f}",
        )
        for d in report.datasets
    ]
    return _table(("dataset", "stage", "records", "excluded", "read", "passes"), rows)


def _truncation(report: Report) -> Iterator[str]:
    for figure in report.truncation:
        if figure.truncated:
            yield (
                f"Truncated for {figure.task}: {figure.truncated / figure.texts:.1%} of {figure.texts:,} "
                f"texts in {figure.dataset} exceed {figure.max_length} tokens, as at {', '.join(figure.keys)}"
            )
    if report.truncation and not any(figure.truncated for figure in report.truncation):
        yield "Truncated: 0.0% of the texts read."


def _memory(plan: dict[str, Any]) -> Iterator[str]:
    if not plan:
        return
    memory = plan["memory"]
    ranks, weights = memory["ranks_per_machine"], memory["weights"]
    total = ranks * (memory["process"] + memory["workers"] + memory["shared"])
    model = "no model" if weights is None else f"{_size(weights)} of weights but no optimiser state"
    yield (
        f"Memory per machine: about {_size(total)}. A rank took {_size(memory['process'])} here, "
        f"with {model}, and its workers {_size(memory['workers'])}."
    )
    yield (
        f"Shared memory per machine: {_size(ranks * memory['shared'])}, for batches of "
        f"{_size(memory['batch'])}. {memory['shared_folder']} has {_size(memory['shared_free'])} free here."
    )


def _verdict(report: Report) -> Iterator[str]:
    kinds = Counter(finding.kind for finding in report.findings)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    yield f"{len(report.findings):,} finding(s): {counts}." if kinds else "No findings."
    if any(dataset["read"] < dataset["records"] for dataset in report.datasets):
        yield "Only a sample was read. --all reads every record."
    if report.exclusions and "leak" in kinds:
        yield "To leave these records out of every task's training data, add this line to the config:"
        is_plain = all(c.isascii() and (c.isalnum() or c in "/._-") for c in report.exclusions)
        yield "EXCLUDE: " + (
            report.exclusions if is_plain else json.dumps(report.exclusions, ensure_ascii=False)
        )
    elif report.exclusions:
        yield f"Wrote {report.exclusions}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[_one_line(cell) for cell in row] for row in (header, *rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *rest in cells:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
