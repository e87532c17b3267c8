import copy
import dataclasses
import os
import pickle
import random
from collections import UserList

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data
from torchvision import transforms

from tests.datasets.own.data import CLASSES, built, config_of, picture
from tests.loader.parts import Numbers, keys_of, ledger, run_and_save, stream
from tests.text.vocabularies import write_bert
from uniloader import DATASETS, ConfigError, DataError, Metadata, Record, build_train_loader
from uniloader.datasets import ImageFolder
from uniloader.datasets.base import fingerprint_of
from uniloader.datasets.wrappers.exclusion import Exclusion, write_exclusions
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.workers.request import WorkerError
from uniloader.structures.traits import DatasetTraits


class Items(data.Dataset):
    classes = CLASSES

    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize(
    ("item", "key", "captions", "labels"),
    [
        (("a.png", "a text"), "0", ["a text"], None),
        (["a.png", ["one", "two"]], "0", ["one", "two"], None),
        (("a.png", 0), "0", ["blue jay"], [1]),
        (("a.png", np.uint8(1)), "0", ["cat"], [2]),
        (("a.png", torch.tensor(2)), "0", ["dog"], [3]),
        (("a.png", np.array([2])), "0", ["dog"], [3]),
        (("a.png", "dog"), "0", ["dog"], [3]),
        (("a.png", -1), "0", [], None),
        ({"image": "a.png", "key": "k", "captions": ["c"], "labels": [2]}, "k", ["c"], [2]),
        ({"image": "a.png", "label": 1, "caption": "c"}, "0", ["c"], [2]),
        ({"file_name": "a.png", "image_id": torch.tensor([7]), "category_id": 2}, "7", ["dog"], [3]),
        ({"file_name": "a.png", "annotations": [{"category_id": 0}]}, "0", [], [1]),
        (Record(key="r", image="a.png", labels=[1]), "r", [], [1]),
    ],
)
def test_the_forms_of_an_item(tmp_path, item, key, captions, labels):
    dataset = built(tmp_path, Items(item))
    record = dataset[-1]
    assert (record.key, record.image, list(record.captions), record.boxes) == (key, "a.png", captions, None)
    assert (record.labels if labels is None else list(record.labels)) == labels
    assert dataset.metadata.class_names == ("__background__", *CLASSES)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (None, "is None"),
        (("a.png", 0.5), r"tuple of \(str, float\)"),
        (("a.png", [0, 1, 0]), r"tuple of \(str, list\)"),
        (("a.png", 1, 2), r"tuple of \(str, int, int\)"),
        ({"image": "a.png", "labels": 1}, 'starts at 0 as "label"'),
    ],
)
def test_an_item_of_no_known_form_stops_the_run(tmp_path, item, message):
    with pytest.raises(ConfigError, match=f"Items, item 0.*{message}"):
        stream(config_of(tmp_path, Items(*[item] * 6)), 1)


def test_items_that_lack_a_task_s_field_are_told_how_to_give_it(tmp_path):
    task = {"TYPE": "Caption", "TOKENIZER": {"PATH": write_bert(tmp_path / "bert")}}
    with pytest.raises(ConfigError, match="thing_classes.*Give its items the key 'captions'"):
        stream(config_of(tmp_path, [("a.png", 1)] * 6, task), 1)


def test_torchvision_s_image_folder_gives_the_stream_of_ours(tmp_path, photos):
    ours = stream(config_of(tmp_path, {"NAME": "ImageFolder", "ROOT": str(photos)}), 3)
    folder = torchvision.datasets.ImageFolder(photos)
    assert stream(config_of(tmp_path, folder), 3) == ours
    theirs, reference = built(tmp_path, folder), ImageFolder(str(photos))
    assert [r.labels.tolist() for r in theirs] == [r.labels.tolist() for r in reference]
    assert theirs.metadata == reference.metadata
    for transform in (transforms.ToTensor(), transforms.PILToTensor(), np.asarray):
        transformed = stream(config_of(tmp_path, torchvision.datasets.ImageFolder(photos, transform)), 1)
        assert [(s[0], s[1], s[4]) for s in transformed[0][1]] == [(s[0], s[1], s[4]) for s in ours[0][1]]


def test_a_dataset_s_own_random_transform_repeats(tmp_path, photos):
    folder = torchvision.datasets.ImageFolder(photos, transforms.RandomCrop(8))
    alone = stream(config_of(tmp_path, folder), 4)
    assert stream(config_of(tmp_path, folder, NUM_WORKERS=2), 4, world_size=3) == alone
    assert len({sample[4] for _, batch in alone for sample in batch}) > 20


def test_normalised_pixels_are_refused(tmp_path, photos):
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)])
    with pytest.raises(ConfigError, match="(?i)normali"):
        stream(config_of(tmp_path, torchvision.datasets.ImageFolder(photos, normalised)), 1)


def test_names_are_not_guessed_behind_a_target_transform(tmp_path, photos, caplog):
    folder = torchvision.datasets.ImageFolder(photos, target_transform=lambda label: int(label == 0))
    dataset = built(tmp_path, folder)
    assert (dataset.metadata.class_names, dataset[0].captions) == ((), [])
    assert "target_transform may change the ids" in caplog.text
    DATASETS.register("birds", folder, thing_classes=["mammal", "bird"])
    assert [built(tmp_path, "birds")[i].captions for i in (0, 11)] == [["bird"], ["mammal"]]


class Decoding(data.Dataset):
    def __init__(self, folder, decode):
        self.files, self.decode = sorted(folder.glob("*/*")), decode

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.decode(str(self.files[index])), "a text"


@pytest.mark.parametrize("decode", [Image.open, torchvision.io.decode_image])
def test_a_broken_file_is_a_bad_sample(tmp_path, photos, decode):
    (photos / "cat/1.png").write_bytes(b"no picture")
    batches = stream(config_of(tmp_path, Decoding(photos, decode), MAX_FAILURE_RATE=1), 2)
    assert set().union(*keys_of(batches)) == {str(i) for i in range(12) if i != 5}
    assert {entry["index"] for entry in ledger(tmp_path / "run")} == {5}


def test_a_bug_in_a_dataset_is_no_bad_sample(tmp_path, photos):
    with pytest.raises(WorkerError, match="RuntimeError"):
        stream(config_of(tmp_path, Decoding(photos, lambda _: torch.ones(2) @ torch.ones(3))), 1)


def test_torch_s_subsets_and_concatenations(tmp_path, photos):
    folder = torchvision.datasets.ImageFolder(photos)
    part, rest = data.random_split(folder, [8, 4], torch.Generator().manual_seed(1))
    dataset = built(tmp_path, part)
    assert [record.image for record in dataset] == [folder.samples[i][0] for i in part.indices]
    assert dataset.metadata.class_names[1:] == tuple(CLASSES)
    _, state = run_and_save(config_of(tmp_path, part), 1)
    with pytest.raises(DataError, match="its data has changed"):
        run_and_save(config_of(tmp_path, data.Subset(folder, [*part.indices[:7], rest.indices[0]])), 1, state)

    halves = [Items(*[(picture(i + first), 0) for i in range(3)]) for first in (0, 3)]
    ((_, samples),) = stream(config_of(tmp_path, data.Subset(data.ConcatDataset(halves), range(6))), 1)
    assert sorted(sample[0] for sample in samples) == ["0/0", "0/1", "0/2", "1/0", "1/1", "1/2"]
    assert len({sample[3] for sample in samples}) == 6
    halves[0].classes = CLASSES[::-1]
    with pytest.raises(ConfigError, match="different class_names"):
        built(tmp_path, data.ConcatDataset(halves))


def test_tensors_and_open_pictures_in_plain_containers(tmp_path, photos):
    files = sorted(photos.glob("*/*"))
    pixels = torch.stack([torchvision.io.decode_image(str(file)) for file in files])
    forms = [
        [(file, 0) for file in files],
        [(Image.open(file), 0) for file in files],
        data.TensorDataset(pixels, torch.zeros(12, dtype=torch.long)),
    ]
    streams = [stream(config_of(tmp_path, form, NUM_WORKERS=2), 4) for form in forms]
    first, *others = ([(s[0], s[4]) for _, batch in one for s in batch] for one in streams)
    assert others == [first, first]


def test_subset_and_exclude_see_records(tmp_path, photos):
    pairs = Items(*[(file, text) for file in sorted(photos.glob("*/*")) for text in "ab"])
    subset = built(tmp_path, {"NAME": "Subset", "DATASET": pairs, "COUNT": 3, "BY": "picture"})
    assert len(subset) == 6 and len({record.image for record in subset}) == 3
    cfg = config_of(tmp_path, pairs)
    cfg.EXCLUDE = str(tmp_path / "exclude.json")
    write_exclusions(cfg.EXCLUDE, [Exclusion(["t.TRAIN"], "an earlier one", [(0, "3")])])
    assert [record.key for record in RunSetup(cfg).task("t").dataset] == [str(i) for i in range(24) if i != 3]


class Endless(data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        yield "a.png", "a text"


def test_what_can_only_be_iterated_is_pointed_to_meta_loader(tmp_path):
    import datasets

    streamed = datasets.Dataset.from_dict({"text": ["a"]}).to_iterable_dataset()
    splits = datasets.IterableDatasetDict(train=streamed)
    for iterable in (Endless(), iter(Endless()), data.DataLoader(Items(1)), streamed, splits):
        DATASETS.register("mine", iterable)
        for form in ("mine", iterable):
            with pytest.raises(ConfigError, match="TASKS.t.TRAIN.*can only be iterated.*MetaLoader"):
                built(tmp_path, form)
        DATASETS.remove("mine")


def test_a_live_hugging_face_dataset(tmp_path):
    import datasets

    label = datasets.ClassLabel(names=CLASSES)
    table = datasets.Dataset.from_dict({"image": [picture(i) for i in range(6)], "label": [0, 1, 2] * 2})
    table = table.cast_column("label", label)
    for form, labels in ((table, [1, 2]), (data.Subset(table, [2, 1]), [3, 2])):
        dataset = built(tmp_path, form)
        assert [dataset[i].labels[0] for i in (0, 1)] == labels
        assert dataset.metadata.class_names[1:] == tuple(CLASSES)
    splits = datasets.DatasetDict(train=table, test=table.add_column("alt", list("abcdef")).select([4]))
    run = RunSetup(
        config_of(tmp_path, splits, {"TEST": {"val": {"NAME": splits, "FIELDS": {"captions": "alt"}}}})
    )
    assert len(run.task("t").dataset) == 6
    assert [record.captions for record in run.task("t", "val").dataset] == [["e"]]
    drawn = table.with_transform(lambda rows: {"image": rows["image"], "caption": [str(random.random())]})
    assert stream(config_of(tmp_path, drawn), 2) == stream(config_of(tmp_path, drawn), 2, world_size=3)


def test_a_registered_class_of_records_still_reaches_components_as_itself(tmp_path):
    dataset = built(tmp_path, "Numbers")
    for form in (dataset, copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert isinstance(form, Numbers) and type(form).__name__ == "Numbers" and form.size == 24
        assert fingerprint_of(form) == fingerprint_of(Numbers())
        assert DatasetTraits.of(form).fingerprint is None and not hasattr(form, "metadata")
    copy.copy(dataset).size, dataset.prefix = 3, "p"
    assert (len(dataset), dataset[0].key) == (24, "p0")


def test_the_classes_of_a_registered_class_count_unless_it_gives_records(tmp_path):
    @DATASETS.register()
    class Either(Items):
        def __init__(self, records: bool):
            super().__init__(Record(key="r") if records else ("a.png", 1))

        def __getitem__(self, index):
            (tmp_path / f"read by {os.getpid()}").touch()
            return super().__getitem__(index)

    def metadata(records):
        cfg = config_of(tmp_path, {"NAME": "Either", "RECORDS": records}, NUM_WORKERS=1)
        return RunSetup(cfg).task("t").dataset_traits.metadata

    assert metadata(True) == Metadata() and metadata(False).class_names[1:] == tuple(CLASSES)
    assert not (tmp_path / f"read by {os.getpid()}").exists()


@dataclasses.dataclass(frozen=True, slots=True)
class Words:
    """Written for the first release, with all that a class may have."""

    _dataset: tuple = ("a", "b")
    LANGUAGE = "en"

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        return Record(key=self._dataset[index])

    def __iter__(self):
        return iter(self._dataset)

    def __contains__(self, word):
        return word.lower() in self._dataset

    def __call__(self, word):
        return self._dataset.index(word)


def test_a_registered_class_keeps_its_special_methods_and_its_fields(tmp_path):
    DATASETS.register(Words)
    words = built(tmp_path, "Words")
    assert (list(words), "A" in words, words("b"), repr(words)) == (["a", "b"], True, 1, repr(Words()))
    assert words == Words() == words == copy.deepcopy(words) and {Words(): 1}[words] == 1
    assert dataclasses.asdict(words) == {"_dataset": ("a", "b")} and type(words).LANGUAGE == "en"
    assert dataclasses.replace(words, _dataset=()) == Words(()) != words
    with pytest.raises(dataclasses.FrozenInstanceError):
        words._dataset = ()
    numbers = built(tmp_path, "Numbers")
    assert vars(numbers) == vars(Numbers()) and numbers in {numbers} and numbers != built(tmp_path, "Numbers")


def test_iterating_gives_records_where_the_items_are_none(tmp_path):
    assert [record.captions for record in built(tmp_path, UserList([("a.png", "a text")]))] == [["a text"]]


@pytest.mark.parametrize("item", [lambda *pair: pair, lambda image, name: {"image": image, "label": name}])
def test_a_class_may_be_given_by_its_name(tmp_path, item):
    items = [item(picture(number), name) for number, name in enumerate(["dog", "cat"] * 3)]
    with build_train_loader(config_of(tmp_path, items, {"TYPE": "Classification"})) as loader:
        _, batch = next(loader)
    assert batch["labels"].tolist() == [1 - int(key) % 2 for key in batch["keys"]]


def test_what_pandas_holds(tmp_path):
    import pandas

    table = pandas.DataFrame({"image": ["a.png", "b.png"], "caption": [np.array(["a", "b"]), np.nan]})
    with pytest.raises(ConfigError, match="DataFrame is indexed by column.*to_dict"):
        built(tmp_path, table)
    with pytest.raises(DataError, match="item 1: its captions are nan"):
        built(tmp_path, table.to_dict("records"))
    assert built(tmp_path, table[:1].to_dict("records"))[0].captions == ["a", "b"]
