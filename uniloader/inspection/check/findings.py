"""What a check finds, as data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault. `file` is the image or video if that is at fault, and `source` the annotation's place."""

    kind: str
    message: str
    tasks: list[str]
    dataset: str | None = None
    key: str | None = None
    file: str | None = None
    source: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Truncation:
    """How many of a dataset's texts are too long for a task, and the first records that have one."""

    task: str
    dataset: str
    max_length: int
    texts: int = 0
    truncated: int = 0
    keys: list[str] = field(default_factory=list)


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    datasets: list[dict[str, Any]] = field(default_factory=list)
    truncation: list[Truncation] = field(default_factory=list)
    exclusions: str | None = None
    """The exclusion file, if one was written."""
