"""Orders in which a task visits its dataset; each registers itself in `SAMPLERS`.

The exported ones are plain torch samplers, for a `DataLoader` of your own.
"""

from uniloader.utils.lazy import lazy_names

__all__ = ["InfiniteConcatDistributedSampler", "IterationBasedBatchSampler"]

__getattr__ = lazy_names(
    __name__,
    {
        "uniloader.samplers.infinite_concat": ["InfiniteConcatDistributedSampler"],
        "uniloader.samplers.iteration_based": ["IterationBasedBatchSampler"],
    },
)
