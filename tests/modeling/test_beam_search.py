from itertools import product

import pytest
import torch

from uniloader.modeling.heads.caption import beam_search

END, VOCABULARY, LENGTH, ROWS = 0, 3, 4, 12
TABLE = torch.randn(ROWS, LENGTH, VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
TABLE = TABLE.log_softmax(-1)


def search(beams, penalty=1.0, rows=range(ROWS), end=END):
    table = TABLE[list(rows)]
    prefixes = torch.ones(len(table), 1, dtype=torch.int64)
    return beam_search(
        lambda ids, own: table[own, ids.shape[1] - 1, ids[:, -1]], prefixes, end, LENGTH, beams, penalty
    )


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_enough_beams_find_the_best_of_all_sequences(penalty):
    def score(row, words):
        ids = [1, *words, END][: LENGTH + 1]
        steps = range(len(ids) - 1)
        return sum(TABLE[row, n, ids[n], ids[n + 1]] for n in steps) / len(steps) ** penalty

    every = [list(words) for length in range(LENGTH + 1) for words in product((1, 2), repeat=length)]
    best = [max(every, key=lambda words: score(row, words)) for row in range(ROWS)]
    assert search(64, penalty) == best
    assert search(1, penalty) != best


@pytest.mark.parametrize("end", [END, None])
def test_one_beam_is_greedy(end):
    for row, found in enumerate(search(1, end=end)):
        ids = [1]
        while len(ids) <= LENGTH and (token := int(TABLE[row, len(ids) - 1, ids[-1]].argmax())) != end:
            ids.append(token)
        assert found == ids[1:]


def test_rows_do_not_affect_each_other():
    assert search(2) == [search(2, rows=[row])[0] for row in range(ROWS)]
