from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass, field

import torch

from uniloader.loader import move_to_device

Pair = namedtuple("Pair", "tensor name")


class Boxes:
    def __init__(self, device="cpu"):
        self.device = device

    def to(self, device):
        return Boxes(device)


@dataclass(frozen=True)
class Target:
    labels: torch.Tensor
    weights: torch.Tensor = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "weights", torch.ones(2))


def test_everything_moves_containers_keep_their_types_and_the_original_stays():
    one = torch.ones(1)
    batch = defaultdict(list, pair=Pair(one, "x"), nested=[(one, Boxes())], target=Target(one))
    batch.update(counts=Counter(a=2), text="left alone", size=one.shape, nothing=None)
    moved = move_to_device(batch, "meta")
    assert {k: type(v) for k, v in moved.items()} == {k: type(v) for k, v in batch.items()}
    assert moved.default_factory is list and type(moved["nested"][0]) is tuple
    tensors = moved["pair"].tensor, moved["nested"][0][0], moved["target"].labels, moved["target"].weights
    assert all(tensor.is_meta for tensor in tensors) and moved["nested"][0][1].device == "meta"
    assert all(moved[key] == batch[key] for key in ("counts", "text", "size", "nothing"))
    assert batch["pair"].tensor is one and batch["target"].labels is one
