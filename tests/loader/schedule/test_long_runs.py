"""A mixer that changes its weights all the time, for longer than a state or the memory keeps them."""

import bisect
import copy
import gc
import itertools
import json
import multiprocessing
import pickle
import random

import pytest

from tests.loader.parts import saved
from uniloader import MIXERS, ConfigError, MetaLoader
from uniloader.loader.schedule import tasks
from uniloader.loader.schedule.paged import PAGE, PagedList


class Wavering:
    def __init__(self, extra=0):
        self.extra = extra

    def weights(self, step):
        return {"a": 1 + step // 2 % 7, "b": 2 + self.extra, "c": 1}

    def next_change(self, step):
        return step - step % 2 + 2


def by_losses():
    return MIXERS.get("LossMixer")({"a": 1, "b": 2, "c": 1}, period=2, delay=2, smoothing=0.5)


def over(mixer):
    return MetaLoader({name: range(10**4) for name in "abc"}, mixer=mixer)


def train(loader, steps):
    seen = []
    for _ in range(steps):
        step, (name, number) = loader.step, next(loader)
        loader.report_loss(step, name, 1 + random.Random(step).random() * ord(name) % 3)
        seen.append((name, number))
    return seen


@pytest.fixture(scope="module", params=[by_losses, Wavering])
def run(request):
    """A run's mixer class, its 1,300 steps, and its states after 400 and 1,200."""
    loader, steps, states = over(request.param()), [], {}
    for end in (400, 1200, 1300):
        steps += train(loader, end - len(steps))
        states[end] = saved(loader)
    return request.param, steps, states


def test_the_state_stops_growing_and_resumes_exactly(run):
    make, steps, states = run
    assert len(json.dumps(states[1200])) < 1.1 * len(json.dumps(states[400]))
    (loader := over(make())).load_state_dict(states[1200])
    assert train(loader, 100) == steps[1200:] and saved(loader) == states[1300]


def test_the_memory_stops_growing_and_every_step_can_be_sought(run):
    make, steps, _ = run

    def segments():
        gc.collect()
        return sum(type(thing) is tasks.Segment for thing in gc.get_objects())

    before, loader = segments(), over(make())
    train(loader, 1300)
    assert segments() - before <= 2 * PAGE < 1300 / 2
    for step in (0, 2 * PAGE - 5, 1000, 600):
        loader.seek(step)
        assert list(itertools.islice(loader, 20)) == steps[step : step + 20]


def test_a_state_with_all_segments_as_the_first_release_wrote_reaches_every_step(run, monkeypatch):
    make, steps, states = run
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "SAVED_SEGMENTS", 10**9)
        train(old := over(make()), 1200)
        state = saved(old)
    assert state["schedule"]["segments"][0]["start"] == 0
    (loader := over(make())).load_state_dict(state)
    assert saved(loader) == states[1200]
    loader.seek(0)
    assert list(itertools.islice(loader, 1200)) == steps[:1200]


def test_steps_before_a_states_own_are_made_again_or_refused(run):
    make, steps, states = run
    first = states[1200]["schedule"]["segments"][0]["start"] + 1
    (loader := over(make())).load_state_dict(states[1200])
    loader.seek(first)
    share = sum(name == "a" for name, _ in steps[:first]) / first
    assert loader.progress()["a"]["delivered_share"] == share
    (other := over(make())).load_state_dict(saved(loader))
    assert next(other) == steps[first]
    assert list(itertools.islice(loader, 1200 - first)) == steps[first:1200]
    if make is Wavering:
        loader.seek(400)
        assert saved(loader) == states[400] and list(itertools.islice(loader, 900)) == steps[400:]
        assert loader.steps_for_passes("c", 0.001) == steps.index(("c", 9)) + 1
        (loader := over(Wavering(extra=1))).load_state_dict(states[1200])
        assert loader.steps_for_passes("c", 0.03) > 1200
    with pytest.raises(ConfigError, match=f"Step {first - 1} cannot be reached.*from {first} on"):
        loader.seek(first - 1)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_loader_outlives_it(run, copied):
    make, steps, _ = run
    train(loader := over(make()), 600)
    loader = copied(loader)
    gc.collect()
    assert train(loader, 100) == steps[600:700]
    loader.seek(3)
    assert next(loader) == steps[3]


def test_a_fork_and_its_parent_read_and_extend_a_paged_list_at_once():
    paged, context = PagedList(abs, range(4 * PAGE)), multiprocessing.get_context("fork")
    barrier = context.Barrier(2, timeout=60)

    def use(sign):
        plain = list(range(4 * PAGE))
        barrier.wait()
        for number in range(4 * PAGE, 100 * PAGE):
            paged.append(sign * number)
            plain.append(sign * number)
            assert paged[number * 131 % len(plain)] == plain[number * 131 % len(plain)]

    (child := context.Process(target=use, args=(-1,))).start()
    use(1)
    child.join()
    assert child.exitcode == 0 and paged[:] == list(range(100 * PAGE))


def test_a_paged_list_acts_as_a_list():
    rng, paged, plain = random.Random(0), PagedList(lambda number: number), []
    for _ in range(60):
        start = rng.choice([len(plain), rng.randint(0, len(plain)), len(plain) // PAGE * PAGE])
        paged[start:] = plain[start:] = range(3 * start, 3 * (start + rng.choice([0, 5, 4 * PAGE])), 3)
        assert len(paged) == len(plain) and paged[:] == plain and paged[-1:] == plain[-1:]
        for key in (-1, *(rng.randint(0, 3 * len(plain) + 3) for _ in range(9))):
            assert paged.count_up_to(key) == bisect.bisect_right(plain, key)
