"""Which processor a task has."""

from collections.abc import Mapping

from uniloader.config import MODELS, CfgNode
from uniloader.config.components import factory_of
from uniloader.config.live import is_live
from uniloader.structures.traits import ModelTraits
from uniloader.utils.errors import ConfigError


def processor_spec(cfg: CfgNode, task: CfgNode) -> CfgNode | None:
    """Return the task's `PROCESSOR`, merged over the config's and that over the model's; None for none."""
    spec = CfgNode({"NAME": "HuggingFaceProcessor"}, ["PROCESSOR"], new_allowed=True)
    # Only a model with a PATH is looked up, so that other loaders import no model code.
    name = cfg.MODEL.get("NAME") if isinstance(cfg.MODEL, Mapping) and "PATH" in cfg.MODEL else None
    model = factory_of(MODELS, name) if is_live(name) or (name and name in MODELS) else None
    if default := ModelTraits.of(model).default_processor:
        spec.merge(default(cfg))
        spec._origins["NAME"] = cfg.MODEL.place("PATH")
    for node in (cfg, task):
        if not (own := node.get("PROCESSOR")):
            continue
        if not isinstance(own, str | Mapping) or (isinstance(own, str) and "/" in own):
            raise ConfigError.at(
                node.place("PROCESSOR"),
                f"expected a mapping, got a {type(own).__name__}. Write {{PATH: a hub name, or a folder from "
                "save_pretrained}.",
            )
        own = CfgNode({"NAME": own} if isinstance(own, str) else own, new_allowed=True)
        if own.get("NAME", spec.NAME) != spec.NAME:
            spec.clear()
        spec.merge(own)
        spec._origins["NAME"] = node.place("PROCESSOR")
    return spec.without_nulls() if "NAME" in spec._origins else None
