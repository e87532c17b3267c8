"""A config or program written for a release gets the stream that the release gave it."""

import json
import re

import pytest

from tests.released import own_loaders
from tests.released.streams import CASES, Stream, config_of
from tests.released.summary import assert_same, read_expected
from uniloader import ConfigError, build_train_loader

ALL = [(group, name) for group, cases in CASES.items() for name in cases]
WITH_STATE = [(group, name) for group, name in ALL if CASES[group][name].get("portable", True)]
WITH_WORKERS = [(group, name, how) for group, name in ALL for how in CASES[group][name].get("workers", ())]


def released(group, name):
    """What was delivered, and the state."""
    expected = read_expected(group)[name]
    return expected, expected.pop("state", None)


@pytest.mark.parametrize(("group", "name"), ALL)
def test_the_stream_is_the_released_one(group, name, drawn, tmp_path):
    delivered, _ = Stream(CASES[group][name], drawn, tmp_path).delivered()
    assert_same(delivered, released(group, name)[0])


@pytest.mark.parametrize(("group", "name", "how"), WITH_WORKERS)
def test_workers_deliver_it_too(group, name, how, drawn, tmp_path):
    overrides = ("DATALOADER.NUM_WORKERS", "2" if how == "fork" else "1", "DATALOADER.START_METHOD", how)
    delivered, _ = Stream(CASES[group][name], drawn, tmp_path, overrides).delivered()
    assert_same(delivered, released(group, name)[0])


@pytest.mark.parametrize(("group", "name"), WITH_STATE)
def test_a_released_state_resumes_it(group, name, drawn, tmp_path):
    expected, state = released(group, name)
    assert_same(Stream(CASES[group][name], drawn, tmp_path).resumed(state), expected["second"])


@pytest.mark.parametrize("name", own_loaders.PROGRAMS)
def test_own_loaders_give_the_released_stream_and_resume_it(name):
    expected, state = released("own_loaders", name)
    assert_same(own_loaders.delivered(name)[0], expected)
    with own_loaders.PROGRAMS[name]() as loader:
        loader.load_state_dict(state)
        assert_same(own_loaders.take(loader), expected["second"])


@pytest.mark.parametrize("field", ["images", "videos", "messages", "answers"])
@pytest.mark.parametrize("data", ["PinExtras", "PinQuestions", "videos"])
def test_data_that_never_has_a_required_extra_is_refused(field, data, drawn, tmp_path):
    """A picture, a video, a question or an answer does not stand in for it."""
    train = {"NAME": data, "LACKING": field, "EVERY": 1} if data == "PinExtras" else data
    cfg = config_of(
        {"task": {"TYPE": {"NAME": "PinProbe", "REQUIRES": [field]}, "TRAIN": train}}, drawn, tmp_path
    )
    with pytest.raises(ConfigError, match=f"needs records with {field}"), build_train_loader(cfg) as loader:
        next(loader)


def test_every_released_component_has_a_case():
    named = set(re.findall(r"\w+", json.dumps(CASES)))
    registered = read_expected("registered")
    assert set(registered) == {"TASKS", "SAMPLERS", "MIXERS", "TRANSFORMS", "CACHES"}
    assert [name for names in registered.values() for name in names if name not in named] == []


@pytest.mark.parametrize("group", CASES)
def test_no_recorded_case_is_dropped(group):
    assert list(read_expected(group)) == list(CASES[group])
