"""The region recipes in configs/, with their data paths unchanged, on a few images and a tiny model."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.datasets import region_files as files
from tests.datasets.region_files import Scene, scenes
from tests.recipes.test_image_text import CONFIGS, jpeg, recipe, train, write
from tests.text.vocabularies import write_bert
from uniloader import ConfigError, build_train_loader
from uniloader.engine import run_config
from uniloader.loader.run_setup import RunSetup

SMALL = ["TASK_DEFAULTS.TRANSFORMS.0.SIZE=32", "SOLVER.MAX_ITER=2"]
SMALL_HEAD = ["TASKS.graphs.HEAD.DIM=16", "TASKS.graphs.HEAD.MAX_OBJECTS=5"]
SMALL_VG = [*SMALL, *SMALL_HEAD, "DATASETS.vg.VAL_SIZE=1"]
VG_SCENES = scenes(3) + scenes(1, "test", 50)


def written(cfg, name):
    return json.loads((Path(cfg.OUTPUT_DIR) / "predictions" / name).read_text())


def first_batch(cfg):
    with build_train_loader(cfg) as loader:
        return next(loader)[1]


@pytest.mark.parametrize("mode", ["PredCls", "SGCls"])
def test_vg150_as_in_scene_graph_benchmark(tmp_path, mode):
    files.write_visual_genome_h5(tmp_path / "vg", VG_SCENES, attributes=True)
    cfg = recipe("vg150_sgb.yaml", tmp_path, *SMALL_VG, f"TASKS.graphs.TYPE.MODE={mode}")
    results = train(cfg)["graphs"]
    assert all(f"{mode}_mR@50" in results[split] for split in ("val", "test"))
    np.testing.assert_allclose(written(cfg, "graphs/test/scene_graphs.json")[0]["bbox"], VG_SCENES[3].boxes)
    batch = first_batch(recipe("vg150_sgb.yaml", tmp_path, "DATASETS.vg.VAL_SIZE=1"))
    assert batch["image_sizes"].tolist() == [[500, 1000]] * 2
    assert [len(target["relations"]) for target in batch["targets"]] == [2, 2]


def share_of_flips(cfg):
    """Of 40 training pictures. Their boxes must have been mirrored with them."""
    with build_train_loader(cfg) as loader:
        batches = [next(loader)[1] for _ in range(20)]
    flips = []
    for batch in batches:
        for image, target in zip(batch["images"], batch["targets"], strict=True):
            x, y = target["boxes"][0].reshape(2, 2).mean(0).int().tolist()
            assert image[2, y - 2, x] > 50 > image[0, y - 2, x]  # the cup is red
            flips.append(x > image.shape[-1] / 2)
    return np.mean(flips)


def test_scene_graph_benchmark_flips_in_training_and_graph_rcnn_never(tmp_path):
    files.write_visual_genome_h5(tmp_path / "vg", VG_SCENES, attributes=True)
    draw_graph_rcnn(tmp_path)
    small = ["TASK_DEFAULTS.TRANSFORMS.0.SIZE=64", "DATASETS.vg.VAL_SIZE=1"]
    flipping = recipe("vg150_sgb.yaml", tmp_path, *small)
    assert 0.25 < share_of_flips(flipping) < 0.75
    assert share_of_flips(recipe("vg150_graph_rcnn.yaml", tmp_path, *small)) == 0
    for_test = RunSetup(flipping).task("graphs", "test").transforms
    assert [type(transform).__name__ for transform in for_test] == ["ResizeShortestEdge", "Normalize"]


def test_a_run_that_began_without_the_flip_goes_on(tmp_path):
    files.write_visual_genome_h5(tmp_path / "vg", VG_SCENES, attributes=True)
    run_config(recipe("vg150_sgb.yaml", tmp_path, *SMALL_VG, "TASK_DEFAULTS.TRANSFORMS.1=null"))
    assert "RandomFlip" not in (tmp_path / "out/config.yaml").read_text()
    run_config(recipe("vg150_sgb.yaml", tmp_path, *SMALL_VG, "SOLVER.MAX_ITER=4"), resume=True)
    assert json.loads((tmp_path / "out/history/0002/attempt.json").read_text())["first_step"] == 2


def test_with_the_flip_removed_first_overrides_find_normalize_where_it_was(tmp_path):
    overrides = ["TASK_DEFAULTS.TRANSFORMS.1=null", "TASK_DEFAULTS.TRANSFORMS.1.CHANNELS=RGB"]
    for name in ("vg150_sgb.yaml", "vg150_own_pictures.yaml"):
        _, normalize = recipe(name, tmp_path, *overrides).TASK_DEFAULTS.TRANSFORMS
        assert (normalize.NAME, normalize.CHANNELS) == ("Normalize", "RGB")


def draw_graph_rcnn(root):
    files.write_visual_genome_h5(root / "vg", VG_SCENES)
    files.write_imdb(root / "vg", VG_SCENES)


def test_vg150_as_in_graph_rcnn(tmp_path):
    draw_graph_rcnn(tmp_path)
    assert (
        train(recipe("vg150_graph_rcnn.yaml", tmp_path, *SMALL_VG))["graphs"]["test"]["PredCls_ngR@100"]
        == 100
    )
    batch = first_batch(recipe("vg150_graph_rcnn.yaml", tmp_path, "DATASETS.vg.VAL_SIZE=1"))
    assert batch["image_sizes"].tolist() == [[512, 1024]] * 2
    assert batch["targets"][0]["relations"].tolist() == [[0, 1, 1]]  # the other pair does not overlap
    red_cup = torch.tensor([30 - 102.9801, 30 - 115.9465, 230 - 122.7717])
    torch.testing.assert_close(batch["images"][0, :, 100, 100], red_cup)


def test_a_trained_detector_runs_on_own_pictures_without_its_training_data(tmp_path):
    files.write_visual_genome_h5(tmp_path / "vg", VG_SCENES, attributes=True)
    trained = recipe("vg150_sgb.yaml", tmp_path, *SMALL_VG, "TASKS.graphs.TYPE.MODE=SGDet")
    assert "SGDet_R@100" in train(trained)["graphs"]["test"]
    elsewhere = tmp_path / "elsewhere"
    files.write_images(elsewhere / "pictures", VG_SCENES[3:])

    def predicted(count):
        counts = [f"TASKS.graphs.HEAD.NUM_{kind}={count}" for kind in ("CLASSES", "PREDICATES")]
        cfg = recipe("vg150_own_pictures.yaml", elsewhere, *SMALL, *SMALL_HEAD, *counts)
        cfg.MODEL.WEIGHTS = str(tmp_path / "out/model_final.pth")
        assert run_config(cfg, eval_only=True) == {"graphs": {"pictures": {}}}
        return written(cfg, "graphs/pictures/scene_graphs.json")

    (graph,), (expected,) = predicted(4), written(trained, "graphs/test/scene_graphs.json")
    assert graph["rel_pairs"] and graph == {**expected, "key": "50.jpg"}
    with pytest.raises(ConfigError, match="NUM_CLASSES and NUM_PREDICATES"):
        predicted("null")


def draw_gqa(root):
    files.write_gqa(root / "gqa", [*scenes(3), Scene(20, boxes=[], labels=[], relations=[])])
    files.write_gqa(
        root / "gqa", [Scene(50, relations=[(0, 1, "on"), (1, 2, "near")])], "val_sceneGraphs.json"
    )


def test_gqa_counts_an_unknown_predicate_as_missed(tmp_path):
    draw_gqa(tmp_path)
    assert train(recipe("gqa.yaml", tmp_path, *SMALL, *SMALL_HEAD))["graphs"]["val"]["PredCls_ngR@100"] == 50


def text_recipe(name, folder, *overrides):
    tokenizer = f"TOKENIZER.PATH={write_bert(folder / 'bert')}"
    return recipe(name, folder, tokenizer, "TASK_DEFAULTS.TRANSFORMS.0.SIZE=32", *overrides)


def draw_refcoco(root):
    splits = ("train", "val", "testA", "testB")
    options = files.write_refcoco(root / "refcoco", [Scene(i, split=s) for i, s in enumerate(splits, 1)])
    (root / "coco").mkdir()
    Path(options["image_root"]).rename(root / "coco/train2014")


def test_refcoco(tmp_path):
    draw_refcoco(tmp_path)
    cfg = text_recipe("refcoco.yaml", tmp_path, "SOLVER.EPOCHS.referring=1")
    results = train(cfg)["referring"]
    for split in ("val", "testA", "testB"):
        overlaps = [entry["iou"] for entry in written(cfg, f"referring/{split}/referents.json")]
        assert len(overlaps) == 6
        assert results[split]["mean_IoU"] == pytest.approx(100 * np.mean(overlaps), abs=0.01)


def draw_vcr(root):
    for name, first in {"train": 10, "val": 20, "test": 30}.items():
        files.write_vcr(root / "vcr", scenes(2, first_id=first), f"{name}.jsonl")


def test_vcr(tmp_path):
    draw_vcr(tmp_path)
    cfg = text_recipe("vcr.yaml", tmp_path, "SOLVER.EPOCHS.vcr=3")
    results = train(cfg)["vcr"]
    assert set(results["val"]) == {"accuracy", "Q2A", "QA2R", "Q2AR"} and results["test"] == {}
    assert np.shape([e["rationale_scores_by_answer"] for e in written(cfg, "vcr/test/choices.json")]) == (
        2,
        4,
        4,
    )


def test_multiple_choice_on_clips(tmp_path):
    frames = ["\t".join([f"v{i}", *[base64.b64encode(jpeg(i)).decode()] * 4]) + "\n" for i in range(2)]
    write(tmp_path / "clips.tsv", "".join(frames))
    items = [
        {"video": f"v{i}", "question": "?", "option_0": "dog", "option_1": "cat", "answer": i} for i in (0, 1)
    ]
    files.write_json(tmp_path / "txt.json", {"train": items, "val": items})
    cfg = text_recipe("vcr.yaml", tmp_path, "SOLVER.EPOCHS.vcr=12", "SOLVER.BASE_LR=1e-3")
    data = {"NAME": "TsvVideoText", "FILES": "clips.tsv", "ANNOTATIONS": "txt.json"}
    cfg.merge_from_other_cfg({"DATASETS": {f"vcr_{split}": data for split in ("train", "val", "test")}})
    assert first_batch(cfg)["images"].ndim == 5
    assert train(cfg)["vcr"]["val"] == {"accuracy": 100}  # only the pixels tell the two questions apart


@pytest.mark.slow
def test_four_tasks_on_two_ranks(real_data, tmp_path):
    command = [sys.executable, CONFIGS.parent / "tools/train_net.py", "--num-gpus", "2"]
    command += ["--config-file", CONFIGS / "four_tasks_mini.yaml", "DATA_ROOT", real_data]
    subprocess.run([*command, "OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", "64"], check=True, timeout=600)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "CIDEr" in results["caption"]["val"] and "t2i_R@5" in results["retrieval"]["val"]
    assert results["mlm"]["val"]["perplexity"] > 1 and results["scene_graph"]["fit"]["PredCls_R@100"] > 0


def test_the_example_dataset_has_all_ten_graphs(real_data, tmp_path):
    cfg = recipe("four_tasks_mini.yaml", tmp_path, f"DATA_ROOT={real_data}")
    dataset = RunSetup(cfg).task("scene_graph").dataset
    records = [dataset[index] for index in range(len(dataset))]
    assert len(records) == 10 and all(Path(record.image).exists() for record in records)
    assert (sum(len(r.boxes) for r in records), sum(len(r.relations) for r in records)) == (172, 458)
