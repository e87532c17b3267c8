import pytest
import torch

from tests.engine.runs import results, toy_cfg
from uniloader import ConfigError
from uniloader.engine import DefaultTrainer, scoring
from uniloader.engine.distributed import parallel


class Grouping:
    """An evaluator in detectron2's manner."""

    def reset(self):
        self.count, self.devices = 0, set()

    def process(self, batch, outputs):
        self.count += len(batch["keys"])
        self.devices |= {batch["images"].device.type, outputs.device.type}

    def evaluate(self):
        return {"one_loss": {"count": self.count}, "bbox": {"AP": torch.tensor(0.5)}}


@pytest.mark.parametrize("given", [Grouping(), [Grouping()], {"one_loss/val": Grouping()}])
def test_evaluators_in_detectron2s_manner(tmp_path, given):
    cfg = toy_cfg(tmp_path)
    returned = DefaultTrainer.test(cfg, DefaultTrainer.build_model(cfg), given)
    assert returned == results(tmp_path) == {"one_loss": {"val": {"count": 101, "bbox/AP": 0.5}}}


def test_a_list_needs_an_evaluator_for_each_test_set(tmp_path):
    cfg = toy_cfg(tmp_path)
    with pytest.raises(ConfigError, match="2 evaluators.*one_loss/val"):
        DefaultTrainer.test(cfg, DefaultTrainer.build_model(cfg), [Grouping(), Grouping()])


def test_a_model_and_batches_from_the_cpu_meet_on_the_device(tmp_path, monkeypatch):
    for module in (parallel, scoring):
        monkeypatch.setattr(module, "current_device", lambda: torch.device("meta"))
    cfg, evaluator = toy_cfg(tmp_path), Grouping()
    model = DefaultTrainer.build_model(cfg)
    DefaultTrainer.test(cfg, model, evaluator)
    assert evaluator.devices == {p.device.type for p in model.parameters()} == {"meta"}
