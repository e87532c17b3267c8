"""The data that passes between components, and the contracts that they keep."""

from uniloader.structures.contracts import (
    IGNORE_LABEL,
    Batch,
    Dataset,
    Evaluator,
    Mixer,
    Model,
    Sampler,
    Task,
    Tokenizer,
    Transform,
)
from uniloader.structures.record import MediaRef, Metadata, Record, Sample

__all__ = [
    "IGNORE_LABEL",
    "Batch",
    "Dataset",
    "Evaluator",
    "MediaRef",
    "Metadata",
    "Mixer",
    "Model",
    "Record",
    "Sample",
    "Sampler",
    "Task",
    "Tokenizer",
    "Transform",
]
