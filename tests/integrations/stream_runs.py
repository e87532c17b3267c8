"""Small runs of `StreamTrainer`. As a script, it is one rank of such a run."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import transformers as hf

from tests.processing.data import config
from tests.tiny_models import WORDS
from uniloader.config.arguments import load_config
from uniloader.integrations.transformers import StreamTrainer
from uniloader.utils import comm

CAPTIONS = [[" ".join(WORDS[n : n + 1 + n * 5 % 9]), WORDS[n]] for n in range(12)]
QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01}
PLAIN_SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def cfg_for(folder, path, task="MaskedLM", *overrides):
    """12 records of different lengths, in batches of 4: three batches make a pass."""
    cfg = config(folder, path, {"TYPE": task, "BATCH_SIZE": 4}, CAPTIONS)
    cfg.merge_from_list(overrides)
    return cfg


def second_task(kind="MaskedLM"):
    return "TASKS.u", f"{{TYPE: {kind}, TRAIN: data, BATCH_SIZE: 2, LOSS_WEIGHT: 0.5}}"


def load(path, **options):
    (name,) = hf.AutoConfig.from_pretrained(path).architectures
    return getattr(hf, name).from_pretrained(path, **options)


def steady(path):
    """The model without dropout."""
    model = load(path)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


class Witness(StreamTrainer):
    """Notes each batch that it trains on. After `survives` of them it calls `die`."""

    survives = None

    def __init__(self, model, cfg, extras=(), **arguments):
        super().__init__(model, hf.TrainingArguments(**QUIET | arguments), cfg=cfg, **dict(extras))
        self.seen = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if model.training:
            if len(self.seen) == self.survives:
                self.die()
            assert inputs.keys() == self.batch["inputs"].keys()
            self.seen.append([self.task, self.batch["keys"]])
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def die(self):
        raise KeyboardInterrupt


class Rank(Witness):
    def die(self):
        self.write_notes()
        comm.synchronize()
        os.kill(os.getpid(), signal.SIGKILL)

    def write_notes(self, **more):
        notes = {"seen": self.seen, "log": self.state.log_history, **more}
        Path(self.args.output_dir, f"notes{comm.get_rank()}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    cfg, options = load_config(sys.argv[1]), json.loads(sys.argv[2])
    Rank.survives = options.pop("survives", None)
    trainer = Rank((steady if options.pop("steady", False) else load)(cfg.PROCESSOR.PATH), cfg, **options)
    trainer.train(trainer.last_checkpoint())
    trainer.save_model()
    trainer.write_notes(scores=trainer.evaluate())
