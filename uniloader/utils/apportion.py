"""Exact shares of a count. Saved loader states depend on every result here: none may change."""

import math
from collections.abc import Sequence


class Apportionment:
    """Sainte-Laguë's method over positive `weights`. `owed` is how far each party starts behind its share.

    Every party's n-th seat has a time at which it is due, and the earliest are served. So no total ever
    falls, and the totals for any number of seats are found without walking there.
    """

    def __init__(self, weights: Sequence[float], owed: Sequence[float] | None = None) -> None:
        total = math.fsum(weights)
        self.shares = [weight / total for weight in weights]
        self._owed = [0.0] * len(weights) if owed is None else owed

    def totals(self, seats: int) -> list[int]:
        """How many of the first `seats` each party has."""
        parties = range(len(self.shares))
        totals = [max(0, math.floor(seats * self.shares[p] + self._owed[p]) - 1) for p in parties]
        for party in parties:
            while self._due(party, totals[party] + 1)[0] <= seats:
                totals[party] += 1
        while sum(totals) > seats:
            totals[max(self._due(p, totals[p]) for p in parties if totals[p])[1]] -= 1
        while sum(totals) < seats:
            totals[min(self._due(p, totals[p] + 1) for p in parties)[1]] += 1
        return totals

    def seats(self, start: int, end: int) -> list[tuple[int, int]]:
        """The seats from `start` up to `end` as they fall due: the party, and how many it had before."""
        spans = enumerate(zip(self.totals(start), self.totals(end), strict=True))
        seats = [(party, had) for party, span in spans for had in range(*span)]
        return sorted(seats, key=lambda seat: self._due(seat[0], seat[1] + 1))

    def _due(self, party: int, nth: int) -> tuple[float, int]:
        return (nth - 0.5 - self._owed[party]) / self.shares[party], party
