"""Orders in which a task visits its dataset, and two torch samplers for a `DataLoader` of your own."""

from uniloader.samplers.aspect_group import AspectGroupSampler
from uniloader.samplers.infinite_concat import InfiniteConcatDistributedSampler
from uniloader.samplers.iteration_based import IterationBasedBatchSampler
from uniloader.samplers.limited import LimitedSampler
from uniloader.samplers.mixture import MixtureSampler
from uniloader.samplers.node_distributed import NodeDistributedSampler
from uniloader.samplers.node_split import NodeSplitSampler
from uniloader.samplers.sequential import SequentialSampler
from uniloader.samplers.shard_shuffle import ShardShuffleSampler
from uniloader.samplers.shuffle import ShuffleSampler

__all__ = [
    "AspectGroupSampler",
    "InfiniteConcatDistributedSampler",
    "IterationBasedBatchSampler",
    "LimitedSampler",
    "MixtureSampler",
    "NodeDistributedSampler",
    "NodeSplitSampler",
    "SequentialSampler",
    "ShardShuffleSampler",
    "ShuffleSampler",
]
