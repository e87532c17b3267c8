import pytest

from tests.datasets import region_files
from tests.datasets.region_files import COLOURS, Scene, write_json
from uniloader import build_train_loader, get_cfg


def write_with_stored_pixels(folder, scenes):
    files = region_files.write_visual_genome_h5(folder, scenes)
    pixels = region_files.write_imdb(folder, scenes)
    return {"graphs": files["graphs"], "dicts": files["dicts"], "pixels": pixels, "val_size": 0}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("VisualGenomeH5", write_with_stored_pixels),
        ("VisualGenomeJson", region_files.write_visual_genome_json),
        ("GqaSceneGraphs", region_files.write_gqa),
    ],
)
def test_grouped_and_flipped_batches_keep_their_labels_true(tmp_path, name, write):
    files = write(tmp_path, [Scene(i, (256, 128) if i % 2 else (64, 128)) for i in range(4)])
    task = {
        "TYPE": "SceneGraph",
        "TRAIN": {"NAME": name} | {option.upper(): value for option, value in files.items()},
        "BATCH_SIZE": 2,
        "SAMPLER": "AspectGroupSampler",
        "TRANSFORMS": [{"NAME": "ResizeShortestEdge", "SIZE": 64}, "RandomFlip"],
    }
    cfg = get_cfg()
    document = {"DATALOADER": {"NUM_WORKERS": 1}, "TASKS": {"graphs": task}}
    cfg.merge_from_file(write_json(tmp_path / "config.yaml", document))
    sides = set()
    with build_train_loader(cfg) as loader:
        for _, (_, batch) in zip(range(6), loader, strict=False):
            assert batch["image_sizes"].tolist() == [list(batch["images"].shape[2:])] * 2
            for image, target in zip(batch["images"], batch["targets"], strict=True):
                xs, ys = ((target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2).long().T
                assert image[:, ys[2], xs[2]].tolist() == pytest.approx(COLOURS["person"], abs=20)
                side = 2 if xs[1] < xs[2] else 3
                assert [1, 2, side] in target["relations"].tolist()
                sides.add(side)
    assert sides == {2, 3}
