"""The tests in this folder run on the GPU with `--device cuda`, and otherwise on the CPU, over gloo."""

import pytest
import torch

from uniloader.engine.distributed.parallel import current_device


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    if request.config.option.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and torch finds none. `make test-gpu DEVICE=cpu` runs it on the CPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # results are held against the CPU's
    return current_device()


@pytest.fixture
def ranks(request, device):
    """The test's number of ranks, if there is a device for each."""
    if device.type == "cuda" and torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param
