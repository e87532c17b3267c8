"""From a config to its model."""

from torch import nn

from uniloader.config import MODELS, CfgNode
from uniloader.config.components import build_component
from uniloader.loader.run_setup import RunSetup
from uniloader.utils.comm import current_topology


def build_model(cfg: CfgNode) -> nn.Module:
    """Build and return the model that `cfg.MODEL` describes, on the CPU. `MODEL.WEIGHTS` is not loaded."""
    spec = cfg.component("MODEL")
    spec.pop("WEIGHTS", None)
    with RunSetup(cfg, current_topology()).active():
        return build_component(MODELS, spec, {"root_cfg": cfg})
