"""Beam search, of which greedy decoding is the case of one beam."""

from collections.abc import Callable

import torch
from torch import Tensor


def beam_search(
    next_log_probs: Callable[[Tensor, Tensor], Tensor],
    prefixes: Tensor,
    end_id: int | None,
    max_tokens: int,
    beams: int,
    length_penalty: float,
) -> list[list[int]]:
    """The best continuation of each row of `prefixes`, without its end token. Rows do not affect each other.

    `next_log_probs(ids, rows)` gives (N, vocabulary) for N unfinished sequences and the rows they continue.
    Sequences are ranked by log-probability over length to the power of `length_penalty`.
    """
    count, start = prefixes.shape
    rows = torch.arange(count, device=prefixes.device)[:, None]
    ids = prefixes[:, None].expand(-1, beams, -1)
    totals = torch.full((count, beams), -torch.inf, device=prefixes.device)
    totals[:, 0] = 0
    lengths = torch.zeros_like(totals)
    growing = totals == 0
    for _ in range(max_tokens):
        if not growing.any():
            break
        log_probs = next_log_probs(ids[growing], growing.nonzero()[:, 0]).float()
        best = log_probs.topk(min(beams, log_probs.shape[1]))
        width = best.values.shape[1]
        # A finished sequence competes on as its own only continuation, at no further cost.
        gains = totals.new_full((count, beams, width), -torch.inf)
        gains[..., 0] = 0
        tokens = ids.new_full(gains.shape, end_id or 0)
        gains[growing], tokens[growing] = best.values, best.indices
        candidates, lengths = totals[..., None] + gains, lengths + growing
        kept = (candidates / lengths.clamp(min=1)[..., None] ** length_penalty).flatten(1).topk(beams).indices
        parents, chosen = kept // width, tokens.flatten(1)[rows, kept]
        ids = torch.cat([ids[rows, parents], chosen[..., None]], 2)
        totals, lengths = candidates.flatten(1)[rows, kept], lengths[rows, parents]
        growing = growing[rows, parents] & totals.isfinite()
        if end_id is not None:
            growing &= chosen != end_id
    return [row[: row.index(end_id)] if end_id in row else row for row in ids[:, 0, start:].tolist()]
