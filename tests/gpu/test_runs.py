"""Whole runs on the device: alone, and over NCCL with DDP and FSDP."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.engine.runs import NOISY, StopAt, assert_same_weights, interrupt, toy_cfg, trainer_of, weights
from tests.modeling.every_head import published_config
from uniloader import DataError
from uniloader.engine import DefaultTrainer, HookBase, default_setup, run_config
from uniloader.engine.distributed import parallel
from uniloader.engine.launch import DEFAULT_TIMEOUT, _spawn_ranks
from uniloader.inspection.replay import replay_step
from uniloader.utils import comm
from uniloader.utils.topology import Topology

SHORT = ("SOLVER.MAX_ITER", "8", "SOLVER.OPTIMIZER", "SGD", "SOLVER.CLIP_GRAD_NORM", "1")
PRECISIONS = ("float32", "bfloat16", "float16")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resumed_run_ends_as_an_undisturbed_one_despite_dropout(tmp_path, precision):
    options = (*SHORT, *NOISY, "SOLVER.PRECISION", precision, "DATALOADER.NUM_WORKERS", "1")
    run_config(toy_cfg(tmp_path / "whole", *options))
    interrupt(toy_cfg(tmp_path / "broken", *options), 6)
    run_config(toy_cfg(tmp_path / "broken", *options), resume=True)
    assert_same_weights(weights(tmp_path / "whole"), weights(tmp_path / "broken"), 1e-6)
    assert replay_step(tmp_path / "broken", 7).verified


class Spoil(HookBase):
    def after_backward(self):
        if self.trainer.iter == 2:
            self.before = {name: value.clone() for name, value in self.trainer.model.state_dict().items()}
            self.trainer.model.stem.bias.grad.fill_(math.nan)


@pytest.mark.parametrize("options", [(), ("SOLVER.OPTIMIZER_OPTIONS", "{FUSED: true}")])
def test_a_bad_gradient_stops_the_run_before_its_update(tmp_path, options):
    trainer = trainer_of(toy_cfg(tmp_path, *options), spoil := Spoil())
    with pytest.raises(DataError, match="At step 2 the gradients"):
        trainer.train()
    assert_same_weights(trainer.model.state_dict(), spoil.before)
    assert replay_step(tmp_path, 2).verified


def test_float16_skips_the_steps_that_overflow(tmp_path):
    results = run_config(toy_cfg(tmp_path, "SOLVER.PRECISION", "float16", "TASK_DEFAULTS.LOSS_WEIGHT", "100"))
    log = (tmp_path / "log.txt").read_text()
    assert "Step 0 makes no update" in log and log.count("makes no update") < 20
    assert math.isfinite(results["one_loss"]["val"]["error"])


class Wrapping(DefaultTrainer):
    """It wraps the model of a single rank too, so that one GPU can try DDP and FSDP."""

    @classmethod
    def build_parallel_model(cls, cfg):
        model = super().build_parallel_model(cfg)
        if comm.get_world_size() > 1:
            return model
        if cfg.SOLVER.PARALLELISM == "fsdp":
            return parallel._shard(model, parallel.current_device())
        return DistributedDataParallel(model, find_unused_parameters=True)


def break_and_resume(configs, backend, folder):
    assert dist.get_backend() == backend
    torch.backends.cudnn.allow_tf32 = False
    for name, cfg in configs.items():
        default_setup(cfg)
        (trainer := Wrapping(cfg)).register_hooks([StopAt(3)])
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        (trainer := Wrapping(cfg)).resume_or_load()
        assert trainer.start_iter == 2
        trainer.train()
        own = parallel.unwrapped(trainer.model).named_parameters()
        whole = {key: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().cpu() for key, p in own}
        if comm.is_main_process():
            torch.save(whole, folder / f"{name}.pt")


@pytest.mark.parametrize("ranks", [1, 2], indirect=True)
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_ranks_that_resume_end_with_the_weights_of_one_process(tmp_path, tiny, device, ranks, parallelism):
    """The toy model counts on the device. CLIP gathers its negatives, and LLaVA's rows may have no image."""
    solver = {
        "OPTIMIZER": "SGD",
        "BASE_LR": 0.01,
        "MAX_ITER": 4,
        "CHECKPOINT_PERIOD": 2,
        "CLIP_GRAD_NORM": 1.0,
    }
    keys = {"SOLVER": solver | {"PARALLELISM": parallelism}, "DATALOADER": {"ACCUM_STEPS": 2}}

    def configs(folder):
        folder.mkdir()
        made = {name: published_config(folder / name, name, tiny) for name in ("clip", "llava, packed")}
        for precision in PRECISIONS:  # with a low weight float16 skips no step, on any number of ranks
            options = ("SOLVER.PRECISION", precision, "TASK_DEFAULTS.LOSS_WEIGHT", "0.1")
            made[precision] = toy_cfg(folder / precision, *options)
        for cfg in made.values():
            cfg.merge_from_other_cfg(keys)
        return made

    backend = "nccl" if device.type == "cuda" else "gloo"
    arguments = configs(tmp_path / "ranks"), backend, tmp_path
    places = [Topology(rank, ranks, ranks) for rank in range(ranks)]
    _spawn_ranks(places, f"file://{tmp_path}/store", DEFAULT_TIMEOUT / 15, break_and_resume, arguments)
    for name, cfg in configs(tmp_path / "alone").items():
        trainer = trainer_of(cfg)
        start = {key: p.detach().cpu().clone() for key, p in trainer.model.named_parameters()}
        trainer.train()
        expected, found = dict(trainer.model.named_parameters()), torch.load(tmp_path / f"{name}.pt")
        moved = torch.cat([(expected[key].detach().cpu() - start[key]).flatten() for key in start])
        error = torch.cat([(expected[key].detach().cpu() - found[key]).flatten() for key in start])
        assert error.norm() < (0.05 if "16" in name else 0.01) * moved.norm(), name
