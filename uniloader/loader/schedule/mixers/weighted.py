"""Constant shares: as given, in turn, or by the sizes of the datasets."""

from collections.abc import Mapping

from uniloader.config import MIXERS
from uniloader.utils.errors import ConfigError


@MIXERS.register(built_in=True)
class WeightedMixer:
    """Each task's share of the steps is its WEIGHT over the sum, whatever the size of its data."""

    def __init__(self, task_weights: Mapping[str, float]) -> None:
        self._weights = dict(task_weights)
        self.tasks = [task for task, weight in task_weights.items() if weight > 0]

    def weights(self, step: int) -> Mapping[str, float]:
        return self._weights

    def next_change(self, step: int) -> None:
        """Return the first step after `step` whose weights may differ, or None if there is none."""
        return


@MIXERS.register(built_in=True)
class RoundRobinMixer(WeightedMixer):
    """The tasks take turns, in the config's order. Unequal WEIGHTs give evenly spaced turns."""

    shuffled = False


@MIXERS.register(built_in=True)
class TemperatureMixer(WeightedMixer):
    """A task's share of the steps goes by WEIGHT × records^(1 / `temperature`).

    At 1 it is in proportion to the data; a high temperature evens the shares out.
    """

    def __init__(
        self, task_weights: Mapping[str, float], task_sizes: Mapping[str, int], temperature: float = 2.0
    ) -> None:
        if not temperature > 0:
            raise ConfigError(f"TEMPERATURE is {temperature}. Give a number above 0.")
        largest = max(task_sizes.values(), default=0) or 1
        # An empty dataset keeps its weight, so that it is reported and not silently left out.
        factors = {
            task: (size / largest) ** (1 / temperature) if size else 1 for task, size in task_sizes.items()
        }
        super().__init__({task: task_weights[task] * factor for task, factor in factors.items()})
