import json

import numpy as np
import pytest
import torch

from tests.tasks.class_data import COLOURS, class_folders, config, picture, table, tar
from tests.tasks.text_data import evaluation_batches, train_batches
from uniloader import DATASETS, Metadata, Record, build_test_loader
from uniloader.loader.run_setup import RunSetup
from uniloader.utils.errors import ConfigError, DataError

NAMES = list(COLOURS)
WNIDS = {"blue": "n00000003", "green": "n00000001", "red": "n00000002"}
FROM_0, FROM_1 = ([(colour, n) for n, colour in enumerate(NAMES, first)] for first in (0, 1))


def seen(batch, names=None):
    """The name that each colour's label has."""
    names = names or batch["class_names"]
    colours = [NAMES[2 - int(image[:, 0, 0].argmax())] for image in batch["images"]]
    return {c: names[n] if n >= 0 else None for c, n in zip(colours, batch["labels"].tolist(), strict=True)}


def evaluated(cfg):
    (batch,) = evaluation_batches(cfg)
    return seen(batch)


def same(*colours):
    return {colour: colour for colour in colours or NAMES}


@DATASETS.register()
class ColouredRecords:
    def __init__(self, names: list[str], first: int):
        self.metadata, self.first = Metadata(class_names=names), first

    def __len__(self):
        return 3

    def __getitem__(self, n):
        return Record(key=n, image=picture(NAMES[n]), labels=np.array([n + self.first]))


def test_class_folders_give_labels_from_0_in_training_and_evaluation(tmp_path):
    data = class_folders(tmp_path / "a", NAMES)
    cfg = config(tmp_path, data, data)
    assert evaluated(cfg) == same()
    assert {k: v for batch in train_batches(cfg, 3) for k, v in seen(batch, NAMES).items()} == same()


def test_a_test_set_with_fewer_classes_is_matched_by_name(tmp_path):
    train, test = class_folders(tmp_path / "a", NAMES), class_folders(tmp_path / "b", NAMES[1:])
    (batch,) = evaluation_batches(config(tmp_path, train, test))
    assert batch["class_names"] == tuple(NAMES) and batch["labels"].tolist() == [1, 1, 2, 2]


def test_a_test_class_that_training_lacks_is_refused_until_all_are_listed(tmp_path):
    train, test = class_folders(tmp_path / "a", NAMES[:2]), class_folders(tmp_path / "b", NAMES[1:])
    with pytest.raises(ConfigError, match="classes that the task lacks: red.*CLASS_NAMES"):
        build_test_loader(config(tmp_path, train, test), "t", "val")
    cfg = config(tmp_path, train, test, CLASS_NAMES=NAMES[::-1])
    assert evaluated(cfg) == same("green", "red")
    assert seen(train_batches(cfg)[0], NAMES[::-1]).items() <= same().items()


@pytest.mark.parametrize("form", ["list", "mapping", "names.txt", "list.json", "mapping.json"])
def test_class_names_replace_wordnet_ids_also_in_a_test_set_that_lacks_some(tmp_path, form):
    train = class_folders(tmp_path / "a", WNIDS)
    test = class_folders(tmp_path / "b", {colour: WNIDS[colour] for colour in ("blue", "red")})
    names = {wnid: colour for colour, wnid in WNIDS.items()} if "map" in form else ["green", "red", "blue"]
    if "." in form:
        (tmp_path / form).write_text("\n".join(names) if "txt" in form else json.dumps(names))
    cfg = config(tmp_path, train, test, CLASS_NAMES=form if "." in form else names)
    assert evaluated(cfg) == same("blue", "red")


def test_numbered_folders_are_renamed_in_the_order_of_their_numbers(tmp_path):
    data = class_folders(tmp_path / "a", {"blue": "1", "green": "2", "red": "10"})
    assert evaluated(config(tmp_path, None, data, CLASS_NAMES=NAMES)) == same()


def test_two_classes_may_share_a_name(tmp_path):
    data = {"NAME": "ColouredRecords", "NAMES": ["__background__", "crane", "crane", "red"], "FIRST": 1}
    assert evaluation_batches(config(tmp_path, data, data))[0]["labels"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"CLASS_NAMES": ["red", "green", "navy"]}, "lacks the data's classes blue"),
        ({"CLASS_NAMES": ["a", "b"]}, "2 names do not replace the data's 3"),
        ({"CLASS_NAMES": {"blue": "a", "red": "b"}}, "lacks the data's classes green"),
        ({"CLASS_NAMES": []}, "is empty"),
        ({"NUM_CLASSES": 4}, "3 classes are named"),
        ({"TEMPLATES": ["a photo"]}, "has no {}"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        evaluated(config(tmp_path, None, class_folders(tmp_path / "a", NAMES), **options))


@pytest.mark.parametrize("write", [table, tar])
@pytest.mark.parametrize("options", [{}, {"CLASS_NAMES": NAMES}, {"NUM_CLASSES": 3}])
def test_ids_from_0_are_refused_before_the_first_batch_until_stated(tmp_path, write, options):
    data = write(tmp_path / f"a.{'csv' if write is table else 'tar'}", FROM_0)
    with pytest.raises(ConfigError, match="FIRST_ID: 0"):
        build_test_loader(config(tmp_path, data, data, **options), "t", "val")
    (batch,) = evaluation_batches(config(tmp_path, data, data, FIRST_ID=0, **options))
    assert seen(batch, NAMES) == same()


def test_bare_ids_are_counted_in_the_training_set_by_a_worker(tmp_path):
    cfg = config(tmp_path, table(tmp_path / "a.csv", FROM_1), table(tmp_path / "b.csv", FROM_1[:2]))
    cfg.DATALOADER.NUM_WORKERS = 1
    (batch,) = evaluation_batches(cfg)
    assert batch["class_names"] == ("0", "1", "2") and batch["labels"].tolist() == [0, 1]


def test_ids_that_fit_either_start_are_warned_of(tmp_path, caplog):
    assert evaluated(config(tmp_path, None, table(tmp_path / "a.csv", FROM_1), CLASS_NAMES=NAMES)) == same()
    assert "cannot tell" not in caplog.text
    evaluated(config(tmp_path, None, table(tmp_path / "b.csv", FROM_0[1:]), CLASS_NAMES=NAMES))
    assert "cannot tell whether the ids count from 0 or 1" in caplog.text


def test_first_id_is_doubted_where_the_reader_has_added_1(tmp_path, caplog):
    data = tar(tmp_path / "a.tar", FROM_0) | {"FIELDS": None}
    assert evaluated(config(tmp_path, data, data, CLASS_NAMES=NAMES)) == same()
    with pytest.raises(ConfigError, match="class id 3, but the ids run from 0 to 2"):
        train_batches(config(tmp_path, data, CLASS_NAMES=NAMES, FIRST_ID=0), 0)
    train_batches(config(tmp_path, data, FIRST_ID=0))
    assert "have had 1 added already" in caplog.text


def test_pairs_of_a_picture_and_a_class_need_no_option(tmp_path):
    pairs = [(picture(colour), number) for colour, number in FROM_0]
    assert seen(evaluation_batches(config(tmp_path, pairs, pairs[1:]))[0], NAMES) == same("green", "red")


def test_a_test_id_beyond_trainings_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="class id 3, but the ids run from 1 to 2"):
        evaluated(config(tmp_path, table(tmp_path / "a.csv", FROM_1[:2]), table(tmp_path / "b.csv", FROM_1)))


def test_names_without_a_background_are_refused_until_stated(tmp_path):
    data = {"NAME": "ColouredRecords", "NAMES": NAMES, "FIRST": 0}
    with pytest.raises(ConfigError, match="begin with 'blue'.*FIRST_ID: 0"):
        evaluated(config(tmp_path, data, data))
    assert evaluated(config(tmp_path, data, data, FIRST_ID=0)) == same()


def test_first_id_leaves_class_folders_alone(tmp_path):
    folders, shard = class_folders(tmp_path / "a", NAMES, 1), tar(tmp_path / "b.tar", FROM_0)
    (batch,) = evaluation_batches(config(tmp_path, folders, [folders, shard], FIRST_ID=0))
    assert batch["labels"].tolist() == [0, 1, 2, 0, 1, 2]


def test_a_column_of_names_is_read_as_answer(tmp_path):
    train = table(tmp_path / "a.csv", same().items(), "answer")
    test = table(tmp_path / "b.csv", [("red", "Red"), ("blue", "")], "answer")
    assert evaluated(config(tmp_path, train, test)) == {"red": "red", "blue": None}
    with pytest.raises(ConfigError, match="'redd', which the task lacks. It has red"):
        evaluated(config(tmp_path, train, table(tmp_path / "c.csv", [("red", "redd")], "answer")))


def test_test_records_may_be_unlabelled_and_none_may_have_several_classes(tmp_path):
    train = class_folders(tmp_path / "a", NAMES)
    test = table(tmp_path / "b.csv", [("blue", ""), ("green", -1), ("red", [3, 3])])
    assert evaluated(config(tmp_path, train, test)) == {"blue": None, "green": None, "red": "red"}
    with pytest.raises(DataError, match="class ids 1, 3, but Classification takes one"):
        evaluated(config(tmp_path, train, table(tmp_path / "c.csv", [("red", 3), ("blue", [1, 3])])))


def test_training_data_without_classes_is_refused(tmp_path):
    data = table(tmp_path / "a.csv", same().items(), "captions")
    with pytest.raises(ConfigError, match="no record has a class.*FIELDS"):
        train_batches(config(tmp_path, data))


def test_templates_give_each_class_its_texts_and_need_no_training_data(tmp_path):
    test = class_folders(tmp_path / "a", {"blue": "b_dog", "red": "cat"})
    absent = {"NAME": "ImageFolder", "ROOT": "absent"}
    cfg = config(tmp_path, absent, test, TEMPLATES=["a {}", "{} c {}"])
    (batch,), tokenizer = evaluation_batches(cfg), RunSetup(cfg).task("t").tokenizer
    texts = ["a b dog", "b dog c b dog", "a cat", "cat c cat"]
    rows = [ids[mask > 0][1:-1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]  # noqa: B905
    assert rows == [tokenizer.tokenize(text)[0] for text in texts]


def test_templates_are_refused_for_classes_that_are_only_ids(tmp_path):
    for data in (class_folders(tmp_path / "a", WNIDS), table(tmp_path / "b.csv", FROM_1)):
        with pytest.raises(ConfigError, match="TEMPLATES need the classes' names"):
            evaluated(config(tmp_path, None, data, TEMPLATES="a {}"))


def test_with_a_processor_the_inputs_hold_the_labels_or_the_texts(tmp_path, tiny):
    import transformers

    data = class_folders(tmp_path / "a", NAMES, 1)
    pictures = [picture(colour) for colour in NAMES]
    texts = [text for name in NAMES for text in (f"a {name}", f"the {name} cat")]
    for model, options, arguments, more in (
        ("vit", {}, {}, {"labels": torch.arange(3)}),
        ("siglip", {"TEMPLATES": ["a {}", "the {} cat"]}, {"text": texts, "padding": "max_length"}, {}),
    ):
        cfg = config(tmp_path, None, data, **options)
        cfg.PROCESSOR = {"PATH": str(tiny(model))}
        (batch,), own = evaluation_batches(cfg), transformers.AutoProcessor.from_pretrained(tiny(model))
        torch.testing.assert_close(
            batch["inputs"], {**own(images=pictures, **arguments, return_tensors="pt"), **more}
        )
        assert batch["labels"].tolist() == [0, 1, 2] and "images" not in batch
