"""The scalars of a run, for hooks and models to put and for writers to read."""

from collections import defaultdict
from typing import Self

from fvcore.common.history_buffer import HistoryBuffer

_HISTORY_LENGTH = 10_000
_storages: list["EventStorage"] = []


def get_event_storage() -> "EventStorage":
    """The storage of the innermost `with EventStorage(...)`."""
    if not _storages:
        raise RuntimeError("get_event_storage() works only inside `with EventStorage(...)`.")
    return _storages[-1]


class EventStorage:
    """Scalars by name, each noted with the step `iter` at which it was put."""

    def __init__(self, start_iter: int = 0) -> None:
        self.iter = start_iter
        self._histories: defaultdict[str, HistoryBuffer] = defaultdict(lambda: HistoryBuffer(_HISTORY_LENGTH))
        self._latest: dict[str, tuple[float, int]] = {}
        self._smoothed: set[str] = set()

    def put_scalar(self, name: str, value: float, smoothing_hint: bool = True) -> None:
        """With `smoothing_hint`, writers report the median of the latest values."""
        self._histories[name].update(float(value), self.iter)
        self._latest[name] = float(value), self.iter
        if smoothing_hint:
            self._smoothed.add(name)

    def put_scalars(self, *, smoothing_hint: bool = True, **scalars: float) -> None:
        for name, value in scalars.items():
            self.put_scalar(name, value, smoothing_hint)

    def history(self, name: str) -> HistoryBuffer:
        if name not in self._histories:
            raise KeyError(f"No scalar {name} has been put.")
        return self._histories[name]

    def latest(self) -> dict[str, tuple[float, int]]:
        """{name: (value, step)}."""
        return self._latest

    def latest_with_smoothing_hint(self, window_size: int = 20) -> dict[str, tuple[float, int]]:
        """Like `latest`, with the median of the last `window_size` values where that was asked for."""
        return {
            name: (
                float(self._histories[name].median(window_size)) if name in self._smoothed else value,
                step,
            )
            for name, (value, step) in self._latest.items()
        }

    def step(self) -> None:
        self.iter += 1

    def __enter__(self) -> Self:
        _storages.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _storages.pop()
