import pickle

import pytest

from uniloader import ConfigError, DataError, get_cfg
from uniloader.datasets.build import build_dataset
from uniloader.datasets.captions.text_corpus import TextCorpus


def texts(dataset):
    return [caption for record in dataset for caption in record.captions]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.txt").write_text("The tide rose.\n\n  Boats left. \n")
    (tmp_path / "b.txt").write_text("Gulls stayed on the pier")
    return tmp_path


def test_blank_lines_are_dropped_before_lines_are_numbered(corpus):
    dataset = pickle.loads(pickle.dumps(TextCorpus(corpus / "a.txt")))
    assert [(r.key, r.captions, r.image) for r in dataset] == [
        ("0", ["The tide rose."], None),
        ("1", ["Boats left."], None),
    ]
    assert dataset[-1].source == f"{corpus}/a.txt, line 3"


@pytest.mark.parametrize("files", ["a.txt+b.txt", "*.txt", ["a.txt", "b.txt"]])
def test_several_files_are_read_in_sequence(corpus, files):
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {"DATA_ROOT": str(corpus), "DATASETS": {"c": {"NAME": "TextCorpus", "FILES": files}}}
    )
    dataset = build_dataset(cfg.DATASETS, "c", {"root_cfg": cfg})
    assert texts(dataset) == ["The tide rose.", "Boats left.", "Gulls stayed on the pier"]


def test_a_plus_may_be_part_of_a_name(corpus):
    (corpus / "c++").mkdir()
    (corpus / "c++/x.txt").write_text("templates")
    (corpus / "a.txt+b.txt").write_text("one file")
    assert texts(TextCorpus(f"{corpus}/c++/*.txt")) == ["templates"]
    assert texts(TextCorpus(f"{corpus}/a.txt+b.txt")) == ["one file"]


def test_packing_adds_lines_until_there_are_enough_words_and_wraps_round(corpus):
    assert texts(TextCorpus(f"{corpus}/*.txt", pack_words=6)) == [
        "The tide rose.\nBoats left.\nGulls stayed on the pier",
        "Boats left.\nGulls stayed on the pier",
        "Gulls stayed on the pier\nThe tide rose.",
    ]
    assert texts(TextCorpus(f"{corpus}/*.txt", pack_words=5))[0] == "The tide rose.\nBoats left."


def test_mistakes_are_named(corpus):
    with pytest.raises(DataError, match="missing.txt"):
        TextCorpus(corpus / "missing.txt")
    with pytest.raises(ConfigError, match="PACK_WORDS"):
        TextCorpus(corpus / "a.txt", pack_words=-1)


def test_wikitext_is_read_whole(real_data):
    assert len(TextCorpus(real_data / "wikitext-2/valid.txt")) == 2461
