"""How many steps a run has."""

from uniloader.config import CfgNode
from uniloader.config.components import located
from uniloader.config.conversion import convert
from uniloader.loader import MetaLoader
from uniloader.utils.errors import ConfigError


def with_run_length(cfg: CfgNode, loader: MetaLoader) -> CfgNode:
    """The config with the `MAX_ITER` that its `EPOCHS` come to."""
    if not cfg.SOLVER.EPOCHS:
        return cfg
    place = cfg.SOLVER.place("EPOCHS")
    epochs = convert(cfg.SOLVER.EPOCHS, dict[str, float], place)
    cfg = cfg.clone()
    cfg.defrost()
    with located(place):
        if min(epochs.values()) <= 0:
            raise ConfigError("give each task a number of passes above 0.")
        cfg.SOLVER.MAX_ITER = max(loader.steps_for_passes(task, passes) for task, passes in epochs.items())
    cfg.freeze()
    return cfg
