"""Two real ranks against one process."""

import pytest
import torch
import transformers as hf

from tests.engine.runs import assert_same_weights, interrupt
from tests.modeling.huggingface.runs import LORA, SHORT_CAPTION, config, model_of, train_batch
from uniloader import build_train_loader
from uniloader.cli import main
from uniloader.engine import launch, run_config
from uniloader.engine.distributed.gradients import GradientComputer
from uniloader.engine.distributed.parallel import parallelize, unwrapped


def save_gradients(configs, folder):
    for name, cfg in configs.items():
        with build_train_loader(cfg) as loader:
            _, batch = next(loader)
        assert len(batch["keys"]) == 2
        for sharded in (False, True):
            model = parallelize(model_of(cfg), sharded)
            GradientComputer(model)("t", [batch], 1.0)
            parameters = unwrapped(model).model.named_parameters()
            gradients = {n: (p.grad.full_tensor() if sharded else p.grad).flatten() for n, p in parameters}
            torch.save(gradients, folder / f"{name}-{sharded}-{torch.distributed.get_rank()}.pt")


def test_two_ranks_give_the_gradient_of_the_models_own_loss_on_the_global_batch(tiny, tmp_path):
    configs = {name: config(tmp_path, tiny(name), "Retrieval") for name in ("clip", "siglip")}
    launch(save_gradients, 2, args=(configs, tmp_path))
    for name, cfg in configs.items():
        alone = hf.AutoModel.from_pretrained(tiny(name))
        alone(**train_batch(cfg)["inputs"]).loss.backward()
        expected = {key: parameter.grad.flatten() for key, parameter in alone.named_parameters()}
        for file in (
            tmp_path / f"{name}-{sharded}-{rank}.pt" for sharded in (False, True) for rank in (0, 1)
        ):
            torch.testing.assert_close(torch.load(file), expected, atol=2e-5, rtol=1e-3)


def break_and_resume(configs):
    for cfg in configs:
        interrupt(cfg, 3)
        run_config(cfg, resume=True)


@pytest.mark.slow
def test_sharded_and_accumulated_runs_resume_and_export_the_model_of_one_process(tiny, tmp_path):
    checkpointed = {"LORA": LORA, "GRADIENT_CHECKPOINTING": True}
    any_lora = {"R": 2, "TARGET_MODULES": "all-linear"}
    cases = [
        ("clip", "Retrieval", {"FREEZE": ["vision_model"]}, "fsdp", 1e-4),
        ("siglip", "Retrieval", checkpointed, "ddp", 1e-4),
        ("llava", SHORT_CAPTION, {**checkpointed, "ADD_TOKENS": ["a red"]}, "fsdp", 1e-4),
        ("vit", "Classification", {"LORA": any_lora, "DTYPE": "bfloat16"}, "fsdp", 5e-3),
    ]

    def configs(ranks):
        for name, kind, options, parallelism, _ in cases:
            solver = {"PARALLELISM": parallelism, "OPTIMIZER": "SGD", "CLIP_GRAD_NORM": 1.0}
            more = {"SOLVER": solver, "DATALOADER": {"ACCUM_STEPS": 2}}
            yield config(tmp_path / f"{name}{ranks}", tiny(name), kind, options, **more)

    launch(break_and_resume, 2, args=(list(configs(2)),))
    for cfg in configs(1):
        run_config(cfg)
    for name, _, _, parallelism, tolerance in cases:
        assert (tmp_path / f"{name}2/run/model_final.dcp").exists() == (parallelism == "fsdp")
        states = []
        for folder in (tmp_path / f"{name}{ranks}" for ranks in (1, 2)):
            assert (
                main(["export", "--run", f"{folder}/run", "--output", f"{folder}/out", "--merge-lora"]) == 0
            )
            states.append(hf.modeling_utils.load_state_dict(str(folder / "out/model.safetensors")))
        assert_same_weights(*states, tolerance)
