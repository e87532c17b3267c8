import json
import math

import pytest

from tests.evaluation.batches import batch_of
from uniloader import DataError, Metadata
from uniloader.evaluation import CaptionEvaluator, caption_scores
from uniloader.evaluation.caption import tokenize


# The expected tokens are those of Stanford CoreNLP 3.4.1, as pycocoevalcap 1.2 runs it.
@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A man's dog isn't here; the dogs' bowls", "a man 's dog is n't here the dogs bowls"),
        ('can\'t be (really) "empty"...', "ca n't be -lrb- really -rrb- empty"),
        ("It's 10:30 a.m. in the U.S., at St. Mary's.", "it 's 10:30 a.m. in the u.s. at st. mary 's"),
        ("A 2.5-inch black/white T-shirt", "a 2.5-inch black/white t-shirt"),
        ("costs $1,000.50 & 5% more!", "costs $ 1,000.50 & 5 % more"),
        ("She cannot see rock 'n' roll", "she can not see rock 'n' roll"),
        ("at six o'clock -- gonna wait?!", "at six o'clock gon na wait ?!"),
        ("The letter A. Then a café’s “naïve” sign", "the letter a then a café 's naïve sign"),
        ("AT&T sign, no. 7, the 1990's and '80s", "at&t sign no. 7 the 1990 's and '80s"),
        ("a dog.A cat,a bird", "a dog.a cat a bird"),
        (" \n", ""),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


def test_scores_equal_pycocoevalcaps_on_real_captions(real_data):
    entries = json.loads((real_data / "caption-scores/flickr30k_predictions.json").read_bytes())
    scores = caption_scores(
        {e["image_name"]: e["prediction"] for e in entries}, {e["image_name"]: e["captions"] for e in entries}
    )
    bleu = {"BLEU-1": 0.44498, "BLEU-2": 0.24080, "BLEU-3": 0.12367, "BLEU-4": 0.06427}
    assert scores == pytest.approx({**bleu, "ROUGE-L": 0.31566, "CIDEr": 0.20372}, abs=1e-5)


def test_perfect_and_empty_captions_score_the_extremes():
    references = {1: ["A dog runs very fast."], 2: ["Two cats sleep on beds"]}
    perfect = caption_scores({1: "a dog runs very fast", 2: "Two cats sleep on beds."}, references)
    assert perfect == pytest.approx({**dict.fromkeys(perfect, 1.0), "CIDEr": 10.0})
    assert set(caption_scores({1: "", 2: "..."}, references).values()) == {0.0}


def test_bleu_clips_repeats_and_takes_the_shorter_of_two_equally_near_lengths():
    assert caption_scores({1: "a a a"}, {1: ["a b", "a a c d"]})["BLEU-1"] == pytest.approx(2 / 3)
    assert caption_scores({1: "a b"}, {1: ["a b c d"]})["BLEU-2"] == pytest.approx(math.exp(-1))


def test_rouge_takes_precision_and_recall_from_different_references():
    assert caption_scores({1: "a b c"}, {1: ["a", "a x b y c"]})["ROUGE-L"] == pytest.approx(1)
    assert caption_scores({1: "a b"}, {1: ["a x y b"]})["ROUGE-L"] == pytest.approx(2.44 * 0.5 / 1.94)


def test_cider_ignores_words_of_every_image_and_charges_for_length():
    # "a" weighs nothing, so the first image's unigrams match fully; nothing else matches.
    scores = caption_scores({1: "dog", 2: "a"}, {1: ["a dog"], 2: ["a cat"]})
    assert scores["CIDEr"] == pytest.approx(10 * math.exp(-1 / 72) / 4 / 2)


@pytest.mark.parametrize(
    ("predictions", "message"),
    [({}, "no predictions"), ({"1": "a"}, "'1' has no ref"), ({1: ["a"]}, "one text")],
)
def test_unscorable_input_is_refused(predictions, message):
    with pytest.raises(DataError, match=message):
        caption_scores(predictions, {1: ["a"]})


def test_records_of_one_image_make_one_prediction_with_all_references(tmp_path):
    evaluator = CaptionEvaluator(tmp_path)
    evaluator.process(batch_of([2, 1], [7, 8], references=[["a red ball"], ["a cat"]]), ["unused", "a cat"])
    evaluator.process(batch_of([0], [7], references=[["a toy"]]), {"captions": ["a red ball"]})
    assert evaluator.evaluate() == caption_scores(
        {0: "a red ball", 1: "a cat"}, {0: ["a toy", "a red ball"], 1: ["a cat"]}
    )
    assert json.loads((tmp_path / "captions.json").read_text()) == [
        {"image_id": 0, "caption": "a red ball"},
        {"image_id": 1, "caption": "a cat"},
    ]


def test_images_without_references_are_written_but_not_scored(tmp_path, caplog):
    evaluator = CaptionEvaluator(tmp_path)
    evaluator.process(batch_of([0], keys=["007"], references=[[]]), ["a cat"])
    assert evaluator.evaluate() == {}
    assert json.loads((tmp_path / "captions.json").read_text()) == [{"image_id": "007", "caption": "a cat"}]
    evaluator.process(batch_of([1], references=[["a dog"]]), ["a dog"])
    assert evaluator.evaluate()["BLEU-1"] == 1
    assert "1 of 2 images" in caplog.text


def test_a_reference_file_replaces_the_records_captions(tmp_path):
    file = tmp_path / "references.json"
    file.write_text(json.dumps({"annotations": [{"image_id": 42, "caption": "a dog"}]}))
    evaluator = CaptionEvaluator(metadata=Metadata(reference_file=str(file)))
    evaluator.process(batch_of([0], references=[["other"]], media_keys=["42"]), ["a dog"])
    assert evaluator.evaluate()["BLEU-2"] == 1
    evaluator.process(batch_of([1], references=[["other"]]), ["a dog"])
    with pytest.raises(DataError, match=r"references.json has no captions for 1 of the 2 .* '1'"):
        evaluator.evaluate()
