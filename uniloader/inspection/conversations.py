"""The conversation that a task makes of a record, for the commands that show it or check it."""

from dataclasses import dataclass
from typing import Self

from uniloader.loader.run_setup import TaskSetup
from uniloader.processing.chat_template import turn
from uniloader.processing.conversation import Conversation
from uniloader.processing.prompts import has_chat_template
from uniloader.structures import Sample
from uniloader.tasks.processed.base import GeneratingTask
from uniloader.tasks.processed.chat import Chat


@dataclass(frozen=True)
class Turns:
    """Gives a sample's turns: its record's own or, for a task that has a `prompt`, the one that asks that."""

    prompt: str | None

    @classmethod
    def of_task(cls, setup: TaskSetup) -> Self | None:
        """Return those of a task, or None if it makes no conversations."""
        if isinstance(task := setup.task, Chat):
            return cls(None if "messages" in task.requires else "")  # a subclass may write its own
        if isinstance(task, GeneratingTask) and has_chat_template(task.processor):
            return cls(setup.cfg.component("TYPE").get("PROMPT") or "")
        return None

    def __call__(self, sample: Sample) -> Conversation:
        """Return the conversation, with a part for each of the sample's images and videos.

        Raises:
            DataError: It is malformed, or does not match them.
        """
        return Conversation.of(sample, None if self.prompt is None else [turn("user", self.prompt)])
