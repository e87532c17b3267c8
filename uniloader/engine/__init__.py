"""Training: `launch`, the trainer, hooks and events, under the names that detectron2 uses."""

from uniloader.config.arguments import collective_timeout, default_argument_parser
from uniloader.engine import hooks
from uniloader.engine.checkpoint.checkpointer import Checkpointer
from uniloader.engine.launch import launch
from uniloader.engine.predictor import DefaultPredictor
from uniloader.engine.reporting.writers import EventWriter, JSONWriter
from uniloader.engine.run import evaluate_only, prepare_run, run_config
from uniloader.engine.startup import default_setup
from uniloader.engine.train_loop import EventStorage, HookBase, TrainerBase, get_event_storage
from uniloader.engine.trainer import DefaultTrainer
from uniloader.evaluation import DatasetEvaluator, inference_on_dataset
from uniloader.utils.comm import reduce_loss_dict

__all__ = [
    "Checkpointer",
    "DatasetEvaluator",
    "DefaultPredictor",
    "DefaultTrainer",
    "EventStorage",
    "EventWriter",
    "HookBase",
    "JSONWriter",
    "TrainerBase",
    "collective_timeout",
    "default_argument_parser",
    "default_setup",
    "evaluate_only",
    "get_event_storage",
    "hooks",
    "inference_on_dataset",
    "launch",
    "prepare_run",
    "reduce_loss_dict",
    "run_config",
]
