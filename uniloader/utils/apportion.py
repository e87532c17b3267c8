"""Exact shares of a count. Saved loader states depend on every result here: none may change."""

import math
from collections.abc import Sequence


class Apportionment:
    """Shares out the positions 0, 1, 2, ... among parts with positive `weights`, by Sainte-Laguë's method.

    Each part's n-th position has a time at which it is due, and the earliest are served. So no total ever
    falls, and the totals for any count are found without walking there. `owed` is how far each part starts
    behind its share.
    """

    def __init__(self, weights: Sequence[float], owed: Sequence[float] | None = None) -> None:
        total = math.fsum(weights)
        self.shares = [weight / total for weight in weights]
        self._owed = [0.0] * len(weights) if owed is None else owed

    def totals(self, count: int) -> list[int]:
        """Return how many of the first `count` positions each part has."""
        parts = range(len(self.shares))
        totals = [max(0, math.floor(count * self.shares[p] + self._owed[p]) - 1) for p in parts]
        for part in parts:
            while self._due(part, totals[part] + 1)[0] <= count:
                totals[part] += 1
        while sum(totals) > count:
            totals[max(self._due(p, totals[p]) for p in parts if totals[p])[1]] -= 1
        while sum(totals) < count:
            totals[min(self._due(p, totals[p] + 1) for p in parts)[1]] += 1
        return totals

    def turns(self, start: int, end: int) -> list[tuple[int, int]]:
        """Return, for each position from `start` up to `end`, its part and how many that part had before."""
        spans = enumerate(zip(self.totals(start), self.totals(end), strict=True))
        turns = [(part, had) for part, span in spans for had in range(*span)]
        return sorted(turns, key=lambda turn: self._due(turn[0], turn[1] + 1))

    def _due(self, part: int, nth: int) -> tuple[float, int]:
        return (nth - 0.5 - self._owed[part]) / self.shares[part], part
