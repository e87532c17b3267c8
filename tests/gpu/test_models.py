"""Every head and objective on the device: against the CPU, in each precision, and with one wait in a step."""

import copy
import math
import warnings

import pytest
import torch

from tests.engine.runs import lines_of
from tests.engine.waits import ACCUMULATED, BY_LOSSES, waits_in_a_step
from tests.modeling.every_head import HEADS, PUBLISHED, head_config, published_config
from uniloader import build_train_loader
from uniloader.engine import run_config
from uniloader.engine.reporting.history import Checksums
from uniloader.inspection.replay import replay_step
from uniloader.loader.pipeline.device import with_each_tensor
from uniloader.modeling import build_model

# SGDet draws its proposals with the device's own generator, and their number depends on the data.
FIXED_HEADS = [name for name in HEADS if name != "SGDet"]


@pytest.fixture
def config(tmp_path, tiny):
    def make(name, **keys):
        if name in HEADS:
            return head_config(tmp_path, name, **keys)
        return published_config(tmp_path, name, tiny, **keys)

    return make


def tensors_in(batch):
    found = []
    with_each_tensor(batch, found.append)
    return found


def losses_and_gradients(model, batch):
    losses = model("t", batch)
    sum(total for total, _ in losses.values()).backward()
    gradients = [p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]
    return {name: (total.item(), count) for name, (total, count) in losses.items()}, torch.cat(gradients)


@pytest.mark.parametrize("name", [*FIXED_HEADS, *PUBLISHED])
def test_batches_losses_and_gradients_are_the_cpus(config, device, name):
    """A worker sends bytes, which `Normalize` or the processor's fast path finishes on the device."""
    cfg = config(name, DATALOADER={"NUM_WORKERS": 1})
    with build_train_loader(cfg) as on_cpu, build_train_loader(cfg, device=device) as on_device:
        (_, expected), (_, batch) = next(on_cpu), next(on_device)
    assert {tensor.device for tensor in tensors_in(batch)} == {device}
    torch.testing.assert_close(tensors_in(batch), tensors_in(expected), check_device=False)
    assert Checksums.of(batch).differences(Checksums.of(expected)) == []

    torch.manual_seed(0)
    model = build_model(cfg).eval()
    losses, gradient = losses_and_gradients(copy.deepcopy(model).to(device), batch)
    expected_losses, expected_gradient = losses_and_gradients(model, expected)
    torch.testing.assert_close(losses, expected_losses, atol=1e-4, rtol=1e-3)
    assert (gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [*HEADS, *PUBLISHED])
def test_a_run_in_mixed_precision_trains_scores_and_replays_on_the_cpu(config, tmp_path, name, precision):
    cfg = config(name, SOLVER={"PRECISION": precision, "MAX_ITER": 2})
    cfg.TASKS.t.LOSS_WEIGHT = 1e-3  # or float16 would spend these steps on finding its scale
    results = run_config(cfg)
    assert results.keys() == ({"t"} if cfg.TASKS.t.TEST else set())
    assert math.isfinite(lines_of(tmp_path / "run/metrics.json")[0]["t/total_loss"])
    assert torch.load(tmp_path / "run/model_final.pth")["optimizer"]  # it has a state once it has stepped
    if name in PUBLISHED and PUBLISHED[name][1] != "Chat":  # the others' data is live, which no replay has
        assert replay_step(tmp_path / "run", 1).verified


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in [*FIXED_HEADS, "siglip", "vit"]),
        *(("SGCls", keys) for keys in (ACCUMULATED, BY_LOSSES, {"DATALOADER": {"NUM_WORKERS": 1}})),
        *(("caption", {"SOLVER": {"PRECISION": precision}}) for precision in ("bfloat16", "float16")),
    ],
    ids=str,
)
def test_a_step_that_logs_nothing_waits_once(config, device, name, keys):
    is_counted = device.type == "cuda"  # tests/engine/test_waits.py counts without one
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        try:
            if is_counted:
                torch.cuda.set_sync_debug_mode("warn")
            in_the_step = waits_in_a_step(config(name, **keys), caught)
        finally:
            if is_counted:
                torch.cuda.set_sync_debug_mode("default")
    places = [f"{own.filename}:{own.lineno}" for own in in_the_step if "synchronizing" in str(own.message)]
    assert len(places) == is_counted, places
