import pytest

from tests.tasks.text_data import config, evaluation_batches, train_batches
from tests.text.vocabularies import write_clip
from uniloader import ConfigError
from uniloader.text.clip import ClipTokenizer

CAPTIONS = [(0, ["!? dog"]), (1, ["cat", "cat"])]


@pytest.fixture
def layout(tmp_path):
    def make(inner, **task):
        entry = {
            "TYPE": {"NAME": "UniPerceiverLayout", "TASK": inner},
            "SAMPLER": "SequentialSampler",
            **task,
        }
        tokenizer = {"NAME": "ClipTokenizer", "PATH": write_clip(tmp_path)}
        return config(tmp_path, {"TRANSFORMS": ["Normalize"], **entry}, CAPTIONS, TOKENIZER=tokenizer)

    return make


@pytest.fixture
def tokens(tmp_path):
    """The ids of the two captions, and of the mask token."""
    clip = ClipTokenizer(write_clip(tmp_path))
    return *(clip.tokenize(f"{texts[0]}<|endoftext|>")[0] for _, texts in CAPTIONS), clip.mask_id


def test_caption_training_joins_the_ids_and_as_many_queries(layout, tokens, tmp_path):
    (batch,), (long, short, spe) = train_batches(layout("Caption", WEIGHT=0.5)), tokens
    image, text = batch["input_sample"]
    assert image["data"] is batch["images"] and image["data"].is_floating_point()
    assert (image["modality"], image["data_type"], image["invalid_mask"]) == ("image", "input", None)
    assert image["sample_info"] == [{"id": i, "path": str(tmp_path / f"{i}.png")} for i in range(2)]
    assert long[0] == 0
    assert text["data"].tolist() == [long + [spe] * 4, [*short, 0, 0, spe, spe, 0, 0]]
    assert text["invalid_mask"].tolist() == [[False] * 8, [False, False, True, True] * 2]
    assert (text["modality"], text["sample_info"]) == ("text", [{"text_spe_cat": True}] * 2)
    assert [target.tolist() for target in batch["target_idx"]] == [[long, [*short, -1, -1]]]
    assert (batch["target_set"], batch["target_sample"], batch["task_name"]) == (["Vocab_Word"], [], "t")
    assert batch["task_info"] == {
        "task_type": "image_caption",
        "dataset_name": "data",
        "batch_size": 2,
        "sampling_weight": 0.5,
    }


def test_caption_evaluation_has_the_image_alone(layout):
    (batch,) = evaluation_batches(layout("Caption", TEST_BATCH_SIZE=7))
    assert [part["modality"] for part in batch["input_sample"]] == ["image"]
    assert batch["target_sample"] == batch["target_idx"] == batch["target_set"] == []
    assert (batch["task_info"]["batch_size"], batch["task_info"]["sampling_weight"]) == (7, 1.0)
    assert batch["references"] == [texts for _, texts in CAPTIONS]
    assert {"keys", "indices", "is_padding", "group_ids"} <= set(batch)


def test_retrieval_training_has_one_caption_as_its_target(layout, tokens):
    (batch,), (long, short, _) = train_batches(layout("Retrieval")), tokens
    (image,), (text,) = batch["input_sample"], batch["target_sample"]
    assert (image["modality"], text["modality"], text["data_type"]) == ("image", "text", "target")
    assert text["data"].tolist() == [long, [*short, 0, 0]]
    assert batch["target_idx"] == batch["target_set"] == []


def test_retrieval_evaluation_flattens_all_captions(layout, tokens):
    (batch,), (long, short, _) = evaluation_batches(layout({"NAME": "Retrieval", "MAX_LENGTH": 3})), tokens
    (image,), (text,) = batch["input_sample"], batch["target_sample"]
    assert text["data"].tolist() == [[*long[:2], long[-1]], [*short, 0], [*short, 0]]
    assert text["sample_info"] == [{"sample_alone": True}] * 2
    assert [info["id"] for info in image["sample_info"]] == [(0, [0]), (1, [1, 1])]


def test_a_corpus_is_packed_masked_and_padded(layout, tokens, tmp_path):
    (tmp_path / "corpus.doc").write_text("!? dog\n\ncat\n")
    inner = {"NAME": "MaskedLM", "MAX_LENGTH": 7, "PAD_TO_MAX": True, "MASK_ENDS": True}
    inner |= {"MASK_PROB": 1, "REPLACE_PROB": 1, "RANDOM_PROB": 0}
    corpus = {"NAME": "TextCorpus", "FILES": "corpus.doc", "PACK_WORDS": 3}
    cfg = layout(inner, TRAIN=corpus)
    cfg.merge_from_list(["TASKS.t.TYPE.TASK_INFO", "{dataset_name: BookWiki}"])
    (batch,), (long, short, spe) = train_batches(cfg), tokens
    (text,), (labels,) = batch["input_sample"], batch["target_idx"]
    assert text["data"].tolist() == [[spe] * 6 + [0]] * 2
    assert labels.tolist() == [[*long, *short, -1], [*short, *long, -1]]
    assert (batch["task_info"]["task_type"], batch["task_info"]["dataset_name"]) == ("text_mlm", "BookWiki")


def test_other_tasks_are_refused(layout):
    with pytest.raises(ConfigError, match="TYPE.*no layout for SceneGraph"):
        train_batches(layout("SceneGraph"))
