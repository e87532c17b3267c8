"""Tasks in turn."""

from uniloader.config import MIXERS
from uniloader.loader.schedule.mixers.weighted import WeightedMixer


@MIXERS.register(built_in=True)
class RoundRobinMixer(WeightedMixer):
    """The tasks take turns, in the config's order. Unequal WEIGHTs give evenly spaced turns."""

    shuffled = False
