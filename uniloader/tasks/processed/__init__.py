"""The forms that tasks take with a processor, whose batches hold a model's `inputs`."""

from typing import Any

from uniloader.config.registry import BUILT_IN
from uniloader.tasks.caption import Caption
from uniloader.tasks.classification import Classification
from uniloader.tasks.masked_lm import MaskedLM
from uniloader.tasks.processed.base import ProcessedTask
from uniloader.tasks.processed.caption import ProcessedCaption
from uniloader.tasks.processed.chat import Chat
from uniloader.tasks.processed.classification import ProcessedClassification
from uniloader.tasks.processed.masked_lm import ProcessedMaskedLM
from uniloader.tasks.processed.retrieval import ProcessedRetrieval
from uniloader.tasks.processed.vqa import ProcessedVqa
from uniloader.tasks.retrieval import Retrieval
from uniloader.tasks.vqa import Vqa
from uniloader.utils.errors import ConfigError

_FORMS: dict[type, type[ProcessedTask]] = {
    Caption: ProcessedCaption,
    Chat: Chat,
    Classification: ProcessedClassification,
    MaskedLM: ProcessedMaskedLM,
    Retrieval: ProcessedRetrieval,
    Vqa: ProcessedVqa,
}


def is_built_in_form(task: Any) -> bool:
    """Whether `task` gives pixels to nothing but its processor. A user's subclass may look at them."""
    return type(task) in _FORMS.values()


def form_with_processor(task: Any) -> type[ProcessedTask] | None:
    """Return the class that the `task` class is with a processor. A user's other tasks stay as they are."""
    if isinstance(task, type) and issubclass(task, ProcessedTask):
        return task
    if task in BUILT_IN and task not in _FORMS:
        raise ConfigError(
            f"{task.__name__} cannot be served through a processor, or by a model that has one; "
            f"{', '.join(sorted(plain.__name__ for plain in _FORMS))} can. Choose another MODEL, and set "
            "PROCESSOR only on the tasks that need it."
        )
    return _FORMS[task] if task in BUILT_IN else None
