"""The base of the tasks that give a model's inputs."""

from collections.abc import Sequence
from typing import Any

from uniloader.config import BuildContext, CfgNode, plain_arguments
from uniloader.processing import HuggingFaceProcessor
from uniloader.structures import Batch
from uniloader.tasks.base import with_template
from uniloader.text.encoding import Template
from uniloader.utils.errors import ConfigError


class ProcessedTask:
    """A task whose `collate` gives `inputs`, the arguments of a model's `forward`. It gets no `images`.

    Its constructor takes the `processor` and its options. `Normalize` is left out of its transforms.
    """

    objective: str
    """The name of the built-in task that a model is to serve it as."""
    requires: Sequence[str]
    processor: HuggingFaceProcessor
    single_image = True
    uses_boxes = False
    stacks_images = False

    @classmethod
    def from_config(cls, cfg: CfgNode, context: BuildContext) -> dict[str, Any]:
        """Read the options, and add the task's `processor`."""
        if context.processor is None:
            raise ConfigError(f"{cls.__name__} needs a processor. Set PROCESSOR.PATH.")
        if not isinstance(context.processor, HuggingFaceProcessor):
            raise ConfigError(
                f"{cls.objective} cannot use a {type(context.processor).__name__}. Derive that from "
                "uniloader.processing.HuggingFaceProcessor, or use it in a task of your own."
            )
        return cls.read_options(cfg) | {"processor": context.processor}

    @classmethod
    def read_options(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor's arguments, but for the processor."""
        return with_template(plain_arguments(cls, cfg, skip=["processor"]), cfg)


class GeneratingTask(ProcessedTask):
    """A task for a model that writes text. An item's `inputs` have `labels`, unless it is to generate."""

    generate: dict[str, Any]
    stop_id: int | None
    """The token with which its template ends an answer, if it has a template."""
    keeps_stills = True

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        samples = [item["inputs"] for item in items]
        return {"inputs": self.processor.join(samples, left="labels" not in samples[0])}


def prompt_of(template: Template | None) -> str | None:
    """Return the prompt in the option `TEMPLATE`, if there is one."""
    if template and template.mask_position:
        raise ConfigError("a model with a processor has no use for MASK_POSITION here. Remove it.")
    return template.prompt if template else None


def checked_length(max_length: int | None) -> int | None:
    """Return the option `MAX_LENGTH`, which must leave room for a token between the special ones."""
    if max_length is not None and max_length < 3:
        raise ConfigError(f"MAX_LENGTH is {max_length}. Give 3 or more, or leave it to the model.")
    return max_length
