"""Ways to share the steps among tasks."""

from uniloader.loader.schedule.mixers.loss_driven import LossMixer
from uniloader.loader.schedule.mixers.scheduled import ScheduleMixer
from uniloader.loader.schedule.mixers.weighted import RoundRobinMixer, TemperatureMixer, WeightedMixer

__all__ = ["LossMixer", "RoundRobinMixer", "ScheduleMixer", "TemperatureMixer", "WeightedMixer"]
