import datetime
import pickle
from pathlib import Path

import pytest

from tests.datasets.region_files import Scene, scenes, write_coco_instances, write_flat_refcoco, write_refcoco
from uniloader.datasets.regions.refcoco import RefCoco
from uniloader.utils.errors import ConfigError, DataError


@pytest.mark.parametrize(("write", "length"), [(write_refcoco, 12), (write_flat_refcoco, 6)])
def test_each_expression_refers_to_its_box(tmp_path, write, length):
    files = write(tmp_path, scenes(2))
    dataset = RefCoco(**files)
    boxes = dict(zip(Scene(0).labels, Scene(0).boxes, strict=True))
    assert len({record.key for record in dataset}) == length
    for record in dataset:
        assert tuple(record.boxes[record.referent]) == boxes[record.captions[0].split()[1]]
        assert len(record.labels) == len(record.boxes)
        assert Path(record.image).is_file()
    assert len({record.media_id for record in RefCoco(files["annotations"])}) == 2


def test_splits(tmp_path):
    splits = ["train", "val", "testA", "testB", "testAB"]
    files = write_refcoco(tmp_path, [Scene(i, split=split) for i, split in enumerate(splits)])

    def chosen(**options):
        return {splits[int(record.image[-5])] for record in RefCoco(**files, **options)}

    assert (chosen(), chosen(stage="test")) == ({"train"}, {"val"})
    assert chosen(split="test") == {"testA", "testB", "testAB"}
    assert chosen(split="testB") == {"testB", "testAB"}
    with pytest.raises(ConfigError, match="no SPLIT trian. Did you mean train"):
        chosen(split="trian")


def test_a_ref_without_its_annotation_is_named(tmp_path):
    files = write_refcoco(tmp_path, scenes(2))
    write_coco_instances(tmp_path, scenes(1))
    with pytest.raises(DataError, match=r"refs\(unc\).p, ref 3: .*instances.json has no annotation 1100"):
        RefCoco(**files)


def test_a_pickle_of_anything_but_plain_data_is_named(tmp_path):
    files = write_refcoco(tmp_path, scenes(1))
    Path(files["annotations"]).write_bytes(pickle.dumps([{"ref_id": datetime.date(2016, 1, 1)}]))
    with pytest.raises(DataError, match=r"refs\(unc\).p: this pickle holds datetime.date"):
        RefCoco(**files)


def test_real_count(real_data):
    dataset = RefCoco(f"{real_data}/refcoco-eval/refcocog_val.json")
    assert len(dataset) == 4896
    assert dataset[0].boxes[0].tolist() == pytest.approx([285.04, 23.29, 424.78, 146.4])
