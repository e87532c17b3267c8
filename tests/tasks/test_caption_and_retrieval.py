import pytest

from tests.tasks.text_data import config, evaluation_batches, train_batches
from tests.text.vocabularies import bert, ids
from uniloader import ConfigError

CAPTIONS = [(0, ["a dog", "b", "c"]), (1, ["a cat runs"])]


def test_caption_labels_line_up_with_the_ids(tmp_path):
    (batch,) = evaluation_batches(config(tmp_path, {"TYPE": "Caption"}, CAPTIONS))
    assert batch["input_ids"][0].tolist() == ids("[CLS] a dog [SEP] [PAD] [PAD]")
    assert batch["labels"][0].tolist() == [-100, *ids("a dog [SEP]"), -100, -100]
    assert batch["references"] == [texts for _, texts in CAPTIONS]


@pytest.mark.parametrize("kind", ["Caption", "Retrieval"])
def test_training_draws_one_caption_per_visit(tmp_path, kind):
    batches = train_batches(config(tmp_path, {"TYPE": kind}, CAPTIONS), 30)
    seen = {
        (k, bert().decode(row)) for b in batches for k, row in zip(b["keys"], b["input_ids"], strict=True)
    }
    assert seen == {("0", "a dog"), ("0", "b"), ("0", "c"), ("1", "a cat runs")}
    assert not {"references", "text_to_image"} & set(batches[0])


def test_retrieval_is_evaluated_on_all_captions(tmp_path):
    (batch,) = evaluation_batches(config(tmp_path, {"TYPE": "Retrieval"}, CAPTIONS))
    assert [bert().decode(row) for row in batch["input_ids"]] == ["a dog", "b", "c", "a cat runs"]
    assert batch["text_to_image"].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("kind", ["Caption", "Retrieval", "MaskedLM", "Matching"])
def test_every_text_task_takes_a_prompt(tmp_path, kind):
    (batch,) = train_batches(
        config(tmp_path, {"TYPE": {"NAME": kind, "TEMPLATE": {"PROMPT": "h ?"}}}, CAPTIONS)
    )
    assert batch["input_ids"][:, :5].tolist() == [ids("[CLS] h ? [SEP] [CLS]")] * 2
    assert kind == "Retrieval" or (batch["labels"][:, :5] == -100).all()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"PROMT": "a"}, "TEMPLATE.PROMT: TEMPLATE has no option PROMT. Did you mean PROMPT"),
        ({"MASK_POSITION": "apend"}, "TEMPLATE.MASK_POSITION: expected one of append"),
        ({"MASK_POSITION": "append"}, "use MaskedLM with MASK_ENDS"),
        ("a prompt", "TEMPLATE: expected a mapping"),
    ],
)
def test_a_wrong_template_is_named(tmp_path, template, message):
    with pytest.raises(ConfigError, match=message):
        train_batches(config(tmp_path, {"TYPE": {"NAME": "Caption", "TEMPLATE": template}}, CAPTIONS))
