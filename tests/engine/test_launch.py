import importlib
from datetime import timedelta

import torch
import torch.distributed as dist

from uniloader.utils import comm
from uniloader.utils.topology import Topology


def test_the_timeout_holds_for_the_gloo_group_beside_another_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "0")  # so that what a rank sets is undone
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    timeouts = []

    def main():
        assert comm.cpu_group() is not dist.group.WORLD
        timeouts.append(comm.cpu_group()._get_backend(torch.device("cpu")).options._timeout)

    launch = importlib.import_module("uniloader.engine.launch")
    launch._run_rank(Topology(), f"file://{tmp_path}/store", timedelta(hours=3), main, ())
    assert timeouts == [timedelta(hours=3)]
