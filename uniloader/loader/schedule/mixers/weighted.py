"""Constant shares."""

from collections.abc import Mapping

from uniloader.config import MIXERS


@MIXERS.register(built_in=True)
class WeightedMixer:
    """Each task's share of the steps is its WEIGHT over the sum, whatever the size of its data."""

    def __init__(self, task_weights: Mapping[str, float]) -> None:
        self._weights = dict(task_weights)
        self.tasks = [task for task, weight in task_weights.items() if weight > 0]

    def weights(self, step: int) -> Mapping[str, float]:
        return self._weights

    def next_change(self, step: int) -> None:
        return None
