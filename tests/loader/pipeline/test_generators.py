import copy
import pickle

import numpy as np
import pytest

from uniloader.loader.pipeline.generators import _states, keyed_rngs
from uniloader.utils.keyed import keyed_rng


@pytest.mark.parametrize("count", [0, 1, 200])
def test_generators_seeded_together_are_those_seeded_alone(count):
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    states = [rng.bit_generator.state for rng in keyed_rngs(keys)]
    assert states == [keyed_rng(key).bit_generator.state for key in keys]


def test_the_states_are_numpys_also_for_short_entropies():
    entropies = [0, 1, 2**32 - 1, 2**32, 2**64 - 1]
    expected = [np.random.SeedSequence(entropy).generate_state(4, np.uint64) for entropy in entropies]
    assert np.array_equal(_states(entropies), expected)


@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_users_transform_may_spawn_from_one_and_copy_it(copied):
    def use(rng):
        first = rng.spawn(2)[1].random()
        seed = copied(rng.bit_generator.seed_seq)
        words = seed.generate_state(4).tolist(), seed.generate_state(4, np.uint64).tolist()
        return first, seed.spawn(1)[0].state, seed.spawn_key, seed.entropy, words, copied(rng).random()

    assert use(keyed_rngs([7])[0]) == use(keyed_rng(7))
