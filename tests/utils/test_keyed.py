import hashlib
from collections import Counter

import numpy as np
import pytest

from uniloader.utils.keyed import Permutation, draw_key, hash_key, keyed_rng, mix


def test_the_values_that_saved_states_depend_on():
    assert hash_key(0, "caption", 7) == 18388077722190301179
    assert draw_key(keyed_rng(0, "caption", 7)) == 14861596968672348298
    assert Permutation(10, 1)[:4] == [5, 9, 3, 8]
    assert Permutation(4_096, 1)[:4] == [3433, 1888, 2215, 62]
    assert Permutation(4_097, 1)[:4] == [4020, 2678, 388, 2749]
    assert Permutation(1_000_000_000_000, 1)[:4] == [773663907195, 100451993883, 913575341285, 517467651579]


def test_the_hashes_are_blake2b_and_splitmix64():
    assert hash_key(-1, "ab") == int.from_bytes(
        hashlib.blake2b(b"i-1;s2:ab", digest_size=8).digest(), "little"
    )
    assert mix([1, 2], 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_different_parts_give_different_keys():
    parts = [(), ("",), (1,), ("1",), (1, 2), (2, 1), (12,), ("a", "b"), ("ab",), ("\udc80",), (2**64 + 1,)]
    assert len({hash_key(*part) for part in parts}) == len(parts)
    assert hash_key(np.int64(3)) == hash_key(3)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4096, 4097, 16384, 16385, 50_001])
def test_a_permutation_has_each_index_once(size):
    assert sorted(Permutation(size, 5)[:]) == list(range(size))


@pytest.mark.parametrize("size", [9, 5000])
def test_it_indexes_like_a_list(size):
    order = Permutation(size, 5)
    whole = order[:]
    assert (order[3], order[-1], order[7:1:-2], order[size:]) == (whole[3], whole[-1], whole[7:1:-2], [])
    with pytest.raises(IndexError):
        order[size]


def assert_uniform(counts):
    """Pearson's statistic lies within five standard deviations of its mean."""
    counts = np.asarray(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), counts.size - 1
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def test_all_short_orders_are_equally_likely():
    counts = Counter(tuple(Permutation(4, key)[:]) for key in range(2400))
    assert len(counts) == 24
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [4096, 4097, 70_000])
def test_an_entry_tells_nothing_of_its_position_its_neighbour_or_the_next_key(size):
    order = np.array(Permutation(size, 0)[:])
    for other in np.arange(size), np.roll(order, 1), np.array(Permutation(size, 1)[:]):
        assert_uniform(np.bincount(order * 16 // size * 16 + other * 16 // size, minlength=256))
        assert_uniform(np.bincount(order % 16 * 16 + other % 16, minlength=256))
