"""Each objective against transformers alone."""

import inspect
import json
import shutil

import pytest
import torch
import transformers as hf
from PIL import Image

from tests import tiny_models
from tests.modeling.huggingface.runs import (
    CLASSES,
    MASKED_LM,
    SHORT_CAPTION,
    ZERO_SHOT,
    config,
    evaluation_batch,
    mean_loss,
    model_of,
    train_batch,
)
from uniloader import ConfigError
from uniloader.cli import main
from uniloader.engine import run_config

CAPTIONERS = ["llava", "git", "blip", "vit_gpt2"]


@pytest.mark.parametrize(
    ("name", "kind", "auto"),
    [
        ("clip", "Retrieval", "AutoModel"),
        ("siglip", "Retrieval", "AutoModel"),
        ("bert", {**MASKED_LM, "MASK_PROB": 0.5}, "AutoModelForMaskedLM"),
        *((name, "Caption", "AutoModelForImageTextToText") for name in CAPTIONERS),
    ],
)
def test_the_loss_is_the_models_own_and_adds_up_over_samples(tiny, tmp_path, name, kind, auto):
    cfg = config(tmp_path, tiny(name), kind)
    model, batch = model_of(cfg), train_batch(cfg)
    if name == "git" and "shift_labels" not in inspect.getsource(hf.GitForCausalLM.forward):
        pytest.skip("in this transformers, GIT's own loss shifts the labels twice")
    own = getattr(hf, auto).from_pretrained(tiny(name))(**batch["inputs"]).loss
    torch.testing.assert_close(mean_loss(model, batch), own)
    if kind != "Retrieval":
        rows = [{"inputs": {key: value[[row]] for key, value in batch["inputs"].items()}} for row in range(4)]
        sums, counts = zip(*(loss for row in rows for loss in model("t", row).values()), strict=True)
        assert len(set(map(int, counts))) > 1
        torch.testing.assert_close(sum(sums) / sum(counts), own)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_pairs_of_one_image_are_no_negatives(tiny, tmp_path, name):
    cfg = config(tmp_path, tiny(name), "Retrieval")
    model, batch = model_of(cfg), train_batch(cfg)
    logits = hf.AutoModel.from_pretrained(tiny(name))(**batch["inputs"]).logits_per_text.detach()
    logits[0, 2] = logits[2, 0] = -torch.inf
    if name == "clip":
        expected = -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()).mean() / 2
    else:
        expected = -torch.nn.functional.logsigmoid(logits * (2 * torch.eye(4) - 1)).sum() / 4
    torch.testing.assert_close(mean_loss(model, {**batch, "group_ids": torch.tensor([7, 8, 7, 9])}), expected)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("name", "kept_of_the_prompt"), [("llava", 0), ("git", 0), ("blip", -1)])
def test_a_caption_is_what_generate_adds_to_the_prompt(tiny, tmp_path, name, kept_of_the_prompt, beams):
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams}
    cfg = config(tmp_path, tiny(name), {"NAME": "Caption", "PROMPT": "a photo of", "GENERATE": settings})
    batch = evaluation_batch(cfg)
    before = batch["inputs"]["input_ids"].clone()
    captions = model_of(cfg).predict("t", batch)["captions"]
    assert torch.equal(batch["inputs"]["input_ids"], before)
    ids = hf.AutoModelForImageTextToText.from_pretrained(tiny(name)).generate(**batch["inputs"], **settings)
    assert ids.shape[1] == before.shape[1] + kept_of_the_prompt + 4
    expected = hf.AutoProcessor.from_pretrained(tiny(name)).batch_decode(
        ids[:, -4:], skip_special_tokens=True
    )
    assert captions == [text.strip() for text in expected] and any(captions)


@pytest.mark.parametrize("name", CAPTIONERS)
def test_a_caption_that_is_learnt_is_generated_and_ends(tiny, tmp_path, name):
    cfg = config(tmp_path, tiny(name), "Caption")
    model, batch = model_of(cfg), train_batch(cfg)
    row = batch["keys"].index("2")
    one = {"inputs": {key: value[[row]] for key, value in batch["inputs"].items()}}
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        mean_loss(model, one).backward()
        optimizer.step()
    assert model.predict("t", evaluation_batch(cfg))["captions"][2] == "bird"


def test_captions_are_by_default_long_enough_and_not_sampled(tiny, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "model")
    hf.GenerationConfig(do_sample=True, max_length=8).save_pretrained(folder)
    cfg = config(tmp_path, str(folder), "Caption")
    model, batch = model_of(cfg), evaluation_batch(cfg)
    first, second = (model.predict("t", batch)["captions"] for _ in range(2))
    assert first == second and max(map(len, first)) > 40


def zero_shot_by_hand(network, path, files):
    processor = hf.AutoProcessor.from_pretrained(path)
    texts = [template.format(name) for name in sorted(CLASSES) for template in ZERO_SHOT["TEMPLATES"]]
    images = [Image.open(file) for file in files]
    outputs = network(
        **processor(images=images, text=texts, padding="max_length", max_length=24, return_tensors="pt")
    )
    classes = torch.nn.functional.normalize(outputs.text_embeds.unflatten(0, (3, 2)).mean(1), dim=-1)
    return outputs.image_embeds @ classes.T * network.logit_scale.exp() + getattr(network, "logit_bias", 0)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_class_texts_are_embedded_once_for_each_state_of_the_weights(tiny, tmp_path, name):
    names = {"TYPE": ZERO_SHOT, "WEIGHT": 0, "TEST": {"val": "classes"}}
    cfg = config(tmp_path, tiny(name), "Retrieval", TASKS={"names": names})
    model, batch, calls = model_of(cfg), evaluation_batch(cfg, "names"), []
    files = sorted((tmp_path / "classes").glob("*/*.png"))
    model.model.text_model.register_forward_hook(lambda *_: calls.append(1))

    def check():
        calls.clear()
        scores = [model.predict("names", batch)["class_scores"] for _ in range(3)][-1]
        assert len(calls) == 1
        torch.testing.assert_close(
            scores, zero_shot_by_hand(model.model, tiny(name), files), atol=1e-4, rtol=0
        )

    check()
    published = {key: value.clone() for key, value in model.state_dict().items()}
    mean_loss(model, train_batch(cfg)).backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    check()
    model.load_state_dict(published)
    check()


def test_a_head_is_matched_by_the_names_of_its_classes(tmp_path, caplog):
    path = tiny_models.vit(tmp_path / "named", CLASSES)
    cfg = config(tmp_path, path, "Classification")
    batch = evaluation_batch(cfg)
    own = hf.AutoModelForImageClassification.from_pretrained(path)(batch["inputs"]["pixel_values"]).logits
    assert list(batch["class_names"]) == ["bird", "cat", "dog"]
    torch.testing.assert_close(model_of(cfg).predict("t", batch)["class_scores"], own[:, [2, 0, 1]])
    with pytest.raises(ConfigError, match="other classes"):
        model_of(cfg).predict("t", {**batch, "class_names": ("a", "b", "c")})

    cfg.MODEL.PATH = tiny_models.vit(tmp_path / "numbered", ["n01", "n02", "n03"])
    torch.testing.assert_close(model_of(cfg).predict("t", batch)["class_scores"], own)
    assert "its 'n01' stands for 'bird'" in caplog.text


@pytest.mark.parametrize("classes", [(), "abcde"])
def test_a_new_head_is_not_scored_untrained(tmp_path, classes):
    cfg = config(tmp_path, tiny_models.vit(tmp_path / "model", classes), "Classification")
    with pytest.raises(ConfigError, match="published model lacks .*model.classifier.weight"):
        run_config(cfg, eval_only=True)


@pytest.mark.parametrize(
    ("name", "kind", "more", "message"),
    [
        ("clip", "Caption", {}, "clip model, and cannot serve the task t. Caption needs an image-to-text"),
        ("llava", "Retrieval", {}, "llava model, and cannot serve the task t. Retrieval needs a dual"),
        ("git", MASKED_LM, {}, "cannot serve the task t"),
        ("clip", "Matching", {}, "Matching cannot be served"),
        ("clip", "Retrieval", {"t": {"HEAD": "RetrievalHead"}}, "has its own head"),
        ("clip", "Classification", {"u": {"TYPE": "Retrieval", "TRAIN": "data"}}, "both t and u"),
        ("llava", {"NAME": "Caption", "GENERATE": {"NUM_BEAM": 2}}, {}, "Did you mean NUM_BEAMS"),
        ("llava", {"NAME": "Caption", "GENERATE": {"MAX_NEW_TOKENS": 0}}, {}, "refuses GENERATE"),
    ],
)
def test_a_task_that_cannot_be_served_is_named(tiny, tmp_path, name, kind, more, message):
    with pytest.raises(ConfigError, match=message):
        model_of(config(tmp_path, tiny(name), kind, TASKS=more))


def test_check_names_it_too(tiny, tmp_path, capsys):
    (file := tmp_path / "config.yaml").write_text(config(tmp_path, tiny("llava"), "Retrieval").dump())
    assert main(["check", "--config-file", str(file)]) != 0
    assert "cannot serve the task t" in "".join(capsys.readouterr())


def test_remote_code_runs_only_when_the_config_asks(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(tiny("clip"), tmp_path / "model")
    (folder / "own.py").write_text(
        f"from transformers import CLIPConfig, CLIPModel\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(CLIPConfig):\n    model_type = 'own'\n"
        "class OwnModel(CLIPModel):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ConfigError, match="MODEL.OPTIONS: {trust_remote_code: true}"):
        model_of(config(tmp_path, str(folder), "Retrieval", PROCESSOR={"PATH": tiny("clip")}))
    assert not (tmp_path / "ran").exists()
    model = model_of(config(tmp_path, str(folder), "Retrieval", {"OPTIONS": {"trust_remote_code": True}}))
    assert type(model.model).__name__ == "OwnModel"


@pytest.mark.parametrize(
    ("name", "kind"), [("siglip", ZERO_SHOT), ("vit", "Classification"), ("vit_gpt2", SHORT_CAPTION)]
)
def test_weights_of_bfloat16_take_the_processors_floats(tiny, tmp_path, name, kind):
    cfg = config(tmp_path, tiny(name), kind)
    exact, batch = mean_loss(model_of(cfg), train_batch(cfg)), train_batch(cfg)
    cfg.MODEL.DTYPE = "bfloat16"
    model = model_of(cfg)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(mean_loss(model, batch), exact, atol=0.1, rtol=0)
    assert len(*model.predict("t", evaluation_batch(cfg)).values()) == 4


def test_a_model_of_timm_gets_a_head_of_the_tasks_classes(tiny, tmp_path):
    timm = hf.TimmWrapperConfig(architecture="test_resnet", num_labels=5)
    path = tiny_models.saved(tmp_path / "model", hf.TimmWrapperForImageClassification, timm)
    cfg = config(tmp_path, path, "Classification", PROCESSOR={"PATH": tiny("vit")})
    assert model_of(cfg).predict("t", evaluation_batch(cfg))["class_scores"].shape == (4, 3)
