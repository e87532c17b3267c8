"""What the tasks on text share."""

from typing import Any

import torch

from uniloader.config import CfgNode, plain_arguments
from uniloader.config.components import Options
from uniloader.structures import Batch
from uniloader.text.encoding import Template, TextEncoder
from uniloader.utils.errors import ConfigError


class TextTask:
    """The base of the tasks on text. A subclass sets `text`, and may take a `template`."""

    text: TextEncoder

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Read the options, with `TEMPLATE` as a `Template`."""
        arguments = plain_arguments(cls, cfg)
        if "template" in arguments:
            if not isinstance(arguments["template"], CfgNode):
                raise ConfigError(f"{cfg.place('TEMPLATE')}: expected a mapping, such as {{PROMPT: a text}}.")
            options = Options.of(arguments["template"], {})
            options["NAME"] = "TEMPLATE"
            arguments["template"] = Template(**plain_arguments(Template, options))
            options.refuse_unread()
        return arguments

    def collate_rows(self, items: list[dict[str, Any]], stage: str) -> Batch:
        """Pad all the items' `rows` of ids into a batch. Evaluation adds `text_to_image`, each row's item."""
        batch = self.text.collate([row for item in items for row in item["rows"]])
        if stage != "train":
            batch["text_to_image"] = torch.tensor([i for i, item in enumerate(items) for _ in item["rows"]])
        return batch
