import pytest

from tests.engine.runs import lines_of, toy_cfg
from uniloader.engine import run_config


def test_tensorboard_gets_the_scalars(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_config(toy_cfg(tmp_path, "TENSORBOARD", "true"))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("total_loss")
    expected = [(line["iteration"], line["total_loss"]) for line in lines_of(tmp_path / "metrics.json")]
    assert [(event.step, pytest.approx(event.value)) for event in events] == expected
