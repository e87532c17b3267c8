"""From a config to its model."""

from torch import nn

from uniloader.config import MODELS, CfgNode
from uniloader.config.components import build_component
from uniloader.loader.run_setup import prepare_process


def build_model(cfg: CfgNode) -> nn.Module:
    """The model that `cfg.MODEL` describes, on the CPU. Loading `MODEL.WEIGHTS` is left to the caller."""
    prepare_process(cfg)
    spec = cfg.component("MODEL")
    spec.pop("WEIGHTS", None)
    return build_component(MODELS, spec, {"root_cfg": cfg})
