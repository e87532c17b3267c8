import copy
import pickle
import threading
from collections.abc import Mapping

import numpy as np
import pytest
import yaml

from uniloader import DATASETS, EVALUATORS, TRANSFORMS, CfgNode, ConfigError, Record, get_cfg
from uniloader.config.components import build_component
from uniloader.config.live import Live, live_objects
from uniloader.config.tasks import task_config


class Locked:
    """It can be neither copied nor pickled."""

    def __init__(self, size: int = 3):
        self.lock, self.size = threading.Lock(), size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return Record(key=index)


class ByIndex(Locked, Mapping):
    def __iter__(self):
        return iter(range(self.size))


class Rows(list):
    pass


def untouched(sample, rng):
    return sample


DATA = {
    "object": Locked(),
    "mapping": ByIndex(),
    "dict": {0: Record(key=0)},
    "subclass": Rows(["a", "b"]),
    "records": [Record(key=0), Record(key=1)],
    "dicts": [{"file_name": "a.jpg", "image_id": 1}],
    "pairs": [(np.zeros((2, 2, 3)), "a caption")],
    "pairs from JSON": [["a.jpg", "a caption"]],
    "array": np.zeros((4, 2)),
}


def value_of(node, key):
    return [spec.NAME.value if isinstance(spec.NAME, Live) else spec.NAME for spec in node.components(key)]


@pytest.mark.parametrize("kind", DATA)
def test_a_dataset_is_the_very_same_wherever_the_config_goes(kind):
    data, first = DATA[kind], get_cfg()
    first.DATASETS.mine = data
    first.TASKS = {"t": {"TYPE": "T", "TRAIN": [data, "mine", {"NAME": "Subset", "DATASET": data}]}}
    first.merge_from_list(["TASKS.t.TEST.val", data, "TASK_DEFAULTS.TRAIN", data, "TASKS.u.TYPE", "T"])
    first.freeze()
    cfg = get_cfg()
    cfg.merge_from_other_cfg(copy.deepcopy(first.clone()))
    task = task_config(cfg, "t")
    listed, name, _ = value_of(task, "TRAIN")
    found = [listed, *value_of(task.TRAIN[2], "DATASET"), *value_of(task.TEST, "val")]
    found += [*value_of(cfg.DATASETS, "mine"), *value_of(task_config(cfg, "u"), "TRAIN")]
    assert [one is data for one in found] == [True] * 5 and name == "mine"
    assert cfg.identity() == first.identity()


@pytest.mark.parametrize("entry", ["{name: Parquet}", "[coco, vg]", "[{NAME: Parquet}]"])
def test_lists_elsewhere_and_in_files_are_no_datasets(load, entry):
    cfg = load(f"TASKS: {{t: {{TYPE: T, TRAIN: [{entry}]}}}}")
    cfg.MINE = CfgNode({"TRAIN": [("a", 1)], "DATASET": [{"b": 2}]})
    assert live_objects(cfg) == {} and cfg.MINE.DATASET[0].b == 2
    with pytest.raises(ConfigError, match="main.yaml:1: TASKS.t.TRAIN.0: expected a component"):
        task_config(cfg, "t").components("TRAIN")


def test_objects_of_one_class_differ_in_identity_but_not_in_text():
    one, other = (CfgNode({"TRAIN": Locked()}) for _ in range(2))
    assert one.identity() != other.identity()
    assert one.dump() == other.dump() and yaml.safe_load(one.dump()) == {"TRAIN": "<live object: Locked>"}


def test_numpy_scalars_are_saved_as_numbers_and_a_hub_token_not_at_all(load):
    cfg = get_cfg()
    cfg.SOLVER.BASE_LR, cfg.SEED, cfg.OUTPUT_DIR = np.float32(0.5), np.int64(3), np.str_("out")
    cfg.MODEL.OPTIONS = {"token": "hf_secret", "revision": "main"}
    again = load(cfg.dump())
    assert (again.SOLVER.BASE_LR, again.SEED, again.OUTPUT_DIR) == (0.5, 3, "out")
    assert again.MODEL.OPTIONS == {"revision": "main"}


def test_a_saved_config_names_what_it_lacks_until_that_is_overridden(load):
    cfg = get_cfg()
    cfg.TASKS.t = {"TYPE": "T", "TRAIN": Locked(), "TRANSFORMS": untouched}
    cfg.TASKS.t.EVALUATOR = {"NAME": "CaptionEvaluator", "CLEAN": (1, untouched)}
    task = task_config(load(cfg.dump()), "t")
    for key, name in ("TRAIN", "Locked"), ("TRANSFORMS", "untouched"):
        with pytest.raises(ConfigError, match=rf"main.yaml:\d+: TASKS.t.{key}: {name} was a live object"):
            task.components(key)
    with pytest.raises(ConfigError, match="TASKS.t.EVALUATOR.CLEAN: untouched was a live object"):
        build_component(EVALUATORS, task.component("EVALUATOR"), {})
    again = load(cfg.dump(), "TASKS.t.TRAIN", "{NAME: Mine}", "TASKS.t.TRANSFORMS", [untouched])
    task = task_config(again, "t")
    assert (value_of(task, "TRAIN"), value_of(task, "TRANSFORMS")) == (["Mine"], [untouched])


def test_a_class_or_function_builds_the_component_unless_components_are_functions():
    def build(registry, value):
        return build_component(registry, CfgNode({"KEY": value}).component("KEY"), {})

    assert len(build(DATASETS, {"NAME": Locked, "SIZE": 5})) == 5
    assert len(build(DATASETS, lambda: Locked(7))) == 7
    assert build(TRANSFORMS, untouched) is untouched
    with pytest.raises(ConfigError, match="KEY.SIZE: Locked is built already"):
        build(DATASETS, {"NAME": Locked(), "SIZE": 5})
    with pytest.raises(ConfigError, match="Locked has no reset"):
        build(EVALUATORS, Locked())


def test_a_live_model_keeps_its_weights_key_and_a_config_pickles():
    cfg = get_cfg()
    cfg.MODEL = Rows
    assert (Rows, "") == (cfg.MODEL.NAME, cfg.MODEL.WEIGHTS)
    cfg.merge_from_list(["MODEL.WEIGHTS", "a.pth", "TASKS.t.TRAIN", DATA["dicts"]])
    again = pickle.loads(pickle.dumps(cfg))
    assert {"NAME": Rows, "WEIGHTS": "a.pth"} == again.MODEL
    assert value_of(again.TASKS.t, "TRAIN") == [DATA["dicts"]]
