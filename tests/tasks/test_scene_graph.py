import numpy as np
import pytest
import torch

from tests.transforms.records import load
from uniloader import DataError, Record


def graph(size=(40, 60), **fields):
    boxes = [[-5, 0, 20, 20], [30, 10, 99, 30], [70, 50, 80, 60]]
    regions = {"boxes": boxes, "labels": [1, 2, 3], "relations": [(0, 1, 4), (0, 1, 5), (2, 0, 6)]}
    return Record(key="k", image=np.full((*size, 3), 255, np.uint8), **regions | fields)


@pytest.mark.parametrize("transforms", [[], ["Normalize"]])
@pytest.mark.parametrize(("options", "shape"), [({}, (704, 800)), ({"SIZE_DIVISOR": 0}, (700, 800))])
def test_images_are_padded_with_zeros_to_a_multiple(tmp_path, options, shape, transforms):
    records = [graph((600, 800)), graph((700, 650))]
    (batch,) = load(tmp_path, records, transforms, {"NAME": "SceneGraph", **options}, batch=2)
    assert batch["images"].shape == (2, 3, *shape)
    assert batch["image_sizes"].tolist() == [[600, 800], [700, 650]]
    for image, (height, width) in zip(batch["images"], batch["image_sizes"], strict=True):
        assert image[:, :height, :width].all() and image.count_nonzero() == 3 * height * width


def test_boxes_are_clipped_but_neither_loading_nor_resizing_removes_one(tmp_path):
    (batch,) = load(tmp_path, [graph()], [{"NAME": "Resize", "SIZE": [20, 30]}], "SceneGraph")
    assert batch["targets"][0]["boxes"].tolist() == [[0, 0, 10, 10], [15, 5, 30, 15], [30, 20, 30, 20]]


def test_training_draws_one_predicate_per_pair_on_each_visit(tmp_path):
    drawn = set()
    for batch in load(tmp_path, [graph()], [], "SceneGraph", passes=12):
        (_, _, predicate), other = batch["targets"][0]["relations"].tolist()
        assert other == [2, 0, 6]
        assert batch["targets"][0]["predicate_matrix"].tolist() == [[0, predicate, 0], [0, 0, 0], [6, 0, 0]]
        drawn.add(predicate)
    assert drawn == {4, 5}


def test_evaluation_keeps_every_triple_and_the_way_back_to_the_original_pixels(tmp_path):
    chain = [{"NAME": "Resize", "SIZE": [20, 30]}, {"NAME": "RandomCrop", "SIZE": [20, 24]}]
    (batch,) = load(tmp_path, [graph()], chain, "SceneGraph", "test")
    assert batch["original_targets"][0]["relations"].tolist() == [[0, 1, 4], [0, 1, 5], [2, 0, 6]]
    assert batch["targets"][0]["relations"].tolist() == [[0, 1, 4], [0, 1, 5]]
    scale, offset = batch["to_original"][0].reshape(2, 2).repeat(1, 2)
    back = batch["targets"][0]["boxes"] * scale + offset
    assert torch.equal(back, torch.tensor([[6.0, 0, 20, 20], [30, 10, 54, 30]]))


def test_an_image_without_objects_gives_empty_targets(tmp_path):
    (batch,) = load(tmp_path, [graph(boxes=[], labels=[], relations=[])], ["RandomCrop"], "SceneGraph")
    shapes = [batch["targets"][0][name].shape for name in ("boxes", "relations", "predicate_matrix")]
    assert shapes == [(0, 4), (0, 3), (0, 0)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"relations": [(0, 3, 1)]}, "refers to box 3"),
        ({"labels": [1, 2]}, "malformed"),
        ({"attributes": [[1]]}, "3 boxes, but attributes for 1"),
        ({"boxes": [[0, 0, 1, float("nan")]] * 3}, "not a number"),
    ],
)
def test_malformed_regions_are_reported_with_their_place(tmp_path, fields, message):
    with pytest.raises(DataError, match=rf"sample k \(graphs.json, row 7\).*{message}"):
        load(tmp_path, [graph(source="graphs.json, row 7", **fields)], [], "SceneGraph", "test")
