import json
from pathlib import Path

import pytest

from tests.datasets.region_files import Scene, scenes, write_coco_instances, write_json
from uniloader.datasets.regions.coco_instances import CocoInstances
from uniloader.utils.errors import DataError


def test_labels_are_contiguous_and_empty_images_stay(tmp_path):
    dataset = CocoInstances(**write_coco_instances(tmp_path, [Scene(1, boxes=[], labels=[]), Scene(2)]))
    assert dataset.metadata.class_names == ("__background__", "cup", "desk", "person")
    assert dataset.metadata.extra["category_ids"] == (None, 1, 4, 7)
    assert dataset[0].boxes.shape == (0, 4)
    record = dataset[1]
    assert (record.key, record.size, record.labels.tolist()) == ("2", (64, 128), [1, 2, 3])
    assert record.boxes.tolist() == [list(box) for box in Scene(2).boxes]
    assert record.extra == {"annotation_ids": ["200", "201", "202"], "is_crowd": [False] * 3}
    assert Path(record.image).is_file()


def test_a_box_outside_its_image_is_clipped_and_reported(tmp_path, caplog):
    files = write_coco_instances(tmp_path, [Scene(3, boxes=[(-9, 0, 5, 5)], labels=["cup"])])
    assert CocoInstances(**files)[0].boxes.tolist() == [[0, 0, 5, 5]]
    assert "instances.json, image 3: box 300 at (-9, 0, 5, 5) reaches outside" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "annotation 1000 has the image_id 99"),
        ({"category_id": 2}, r"annotations\[0\]: the category_id 2"),
        ({"bbox": [1, 2, "3", 4]}, r"annotations\[0\]: a box should be four numbers"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, change, message):
    path = Path(write_coco_instances(tmp_path, scenes(1))["annotations"])
    document = json.loads(path.read_text())
    document["annotations"][0].update(change)
    with pytest.raises(DataError, match=f"instances.json.*{message}"):
        CocoInstances(write_json(path, document))


@pytest.mark.parametrize(("split", "counts"), [("train2017", (80, 739)), ("val2017", (79, 624))])
def test_real_counts(real_data, split, counts):
    dataset = CocoInstances(f"{real_data}/coco-mini/annotations/instances_{split}.json")
    assert (len(dataset), sum(len(record.boxes) for record in dataset)) == counts
