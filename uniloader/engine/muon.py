"""torch's Muon for a whole model. It takes only matrices, and its manual gives the rest to AdamW."""

from collections.abc import Iterable
from typing import Any

import torch


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon, with its `options`, for the matrices that are not among the `embeddings`; AdamW for all else."""

    def __init__(self, params: list[Any], embeddings: Iterable[torch.Tensor] = (), **options: Any) -> None:
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        excepted, self._parts = set(map(id, embeddings)), {}
        for is_muon, kind, own in ((True, torch.optim.Muon, options), (False, torch.optim.AdamW, {})):
            split = (
                group | {"params": chosen, "is_muon": is_muon}
                for group in groups
                if (
                    chosen := [
                        p for p in group["params"] if (p.ndim == 2 and id(p) not in excepted) == is_muon
                    ]
                )
            )
            if own_groups := list(split):
                self._parts[is_muon] = kind(own_groups, **own)
        super().__init__([group for part in self._parts.values() for group in part.param_groups], {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for is_muon, part in self._parts.items():  # anew, as loading a state replaces both
            part.state = self.state
            part.param_groups = [group for group in self.param_groups if group["is_muon"] == is_muon]
            part.step()
