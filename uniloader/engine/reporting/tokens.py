"""Tokens per second, for our trainer and for transformers'."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from uniloader.processing.packed_rows import real_tokens


def tokens_in(batches: Iterable[Any]) -> Any:
    """Return how many real tokens the batches' `inputs` have: as a tensor on their device, or 0 for none."""
    return sum(count for count in map(real_tokens, batches) if count is not None)


class TokenTally:
    """Each task's tokens, and the time of its steps."""

    def __init__(self) -> None:
        self._tokens = defaultdict[str, Any](int)
        self._seconds = defaultdict[str, float](float)

    def add(self, task: str, tokens: Any, seconds: float) -> None:
        """Count a step of `task`. If `tokens` is a tensor, it is not read yet."""
        self._tokens[task] += tokens
        self._seconds[task] += seconds

    def take_rates(self, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> dict[str, float]:
        """Return each `TASK/tokens_per_second` since the last call. `gather` may add other ranks' counts."""
        counts = gather({task: int(tokens) for task, tokens in self._tokens.items()})
        rates = {task: sum(own.get(task, 0) for own in counts) / t for task, t in self._seconds.items()}
        self._tokens.clear()
        self._seconds.clear()
        return {f"{task}/tokens_per_second": rate for task, rate in rates.items() if rate}
