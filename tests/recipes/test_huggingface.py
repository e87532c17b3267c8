"""The recipes of published models, on real pictures."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.engine.runs import assert_same_weights, finish, results, start, weights
from tests.recipes.test_image_text import CONFIGS
from uniloader import build_test_loader, build_train_loader
from uniloader.cli import main
from uniloader.config.arguments import load_config
from uniloader.engine import run_config
from uniloader.engine.restore import config_of_run, restore_model

SIGLIP, SMOLVLM = CONFIGS / "siglip_lora.yaml", CONFIGS / "smolvlm_lora.yaml"
HELD_OUT = "coco-mini/annotations/captions_val2017.json"


def alone(model, annotations, real_data):
    script = Path(__file__).with_name("siglip_alone.py")
    command = [sys.executable, script, model, annotations, real_data / "coco-mini/val2017"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def few_pictures(real_data, folder, task, count):
    """Overrides that train and score on a few pictures with one caption each, and their file."""
    coco = json.loads((real_data / HELD_OUT).read_text())
    captions = {entry["image_id"]: entry for entry in coco["annotations"]}
    images = coco["images"][:count]
    file = folder / "few.json"
    file.write_text(json.dumps({"images": images, "annotations": [captions[i["id"]] for i in images]}))
    data = json.dumps({"NAME": "CocoCaptions", "ANNOTATIONS": str(file), "IMAGE_ROOT": "coco-mini/val2017"})
    own = {"TRAIN": data, "TEST.val": data, "BATCH_SIZE": count}
    overrides = [f"TASKS.{task}.{key}={value}" for key, value in own.items()]
    return [*overrides, f"DATA_ROOT={real_data}", "DATALOADER.NUM_WORKERS=0", "SOLVER.WARMUP_ITERS=0"], file


@pytest.mark.parametrize(("recipe", "stand_in"), [(SIGLIP, "siglip"), (SMOLVLM, "smolvlm")])
def test_a_recipe_is_short_and_passes_the_check(recipe, stand_in, tiny, real_data):
    assert len(recipe.read_text().splitlines()) <= 25
    overrides = [f"DATA_ROOT={real_data}", f"MODEL.PATH={tiny(stand_in)}", "DATALOADER.NUM_WORKERS=0"]
    assert main(["check", "--config-file", str(recipe), *overrides]) == 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_siglip_gets_its_own_inputs_and_scores_as_with_transformers_alone(real_data, tmp_path):
    cfg = load_config(SIGLIP, [f"DATA_ROOT={real_data}", f"OUTPUT_DIR={tmp_path}", "MODEL.LORA=null"])
    coco, processor = (
        json.loads((real_data / HELD_OUT).read_text()),
        hf.AutoProcessor.from_pretrained(cfg.MODEL.PATH),
    )
    files, seen = {str(image["id"]): image["file_name"] for image in coco["images"]}, []
    with build_test_loader(cfg, "retrieval", "val") as loader:
        for batch in loader:
            keys = [
                key
                for key, is_padding in zip(batch["keys"], batch["is_padding"], strict=True)
                if not is_padding
            ]
            texts = [a["caption"] for key in keys for a in coco["annotations"] if str(a["image_id"]) == key]
            images = [Image.open(real_data / "coco-mini/val2017" / files[key]).convert("RGB") for key in keys]
            own = processor(images=images, text=texts, padding="max_length", return_tensors="pt")
            assert batch["inputs"].keys() == own.keys()
            assert torch.equal(batch["inputs"]["input_ids"][: len(texts)], own["input_ids"])
            levels = (batch["inputs"]["pixel_values"][: len(keys)] - own["pixel_values"]) * 0.5 * 255
            assert levels.abs().max() <= 2
            seen += keys
    assert len(set(seen)) == 79
    ours = run_config(cfg, eval_only=True)["retrieval"]["val"]
    theirs = alone(cfg.MODEL.PATH, real_data / HELD_OUT, real_data)["recalls"]
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs) and theirs["t2i_R@1"] > 70


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_siglip_learns_survives_a_kill_and_is_exported(real_data, tmp_path):
    overrides, file = few_pictures(real_data, tmp_path, "retrieval", 3)
    overrides += ["SOLVER.MAX_ITER=3", "SOLVER.CHECKPOINT_PERIOD=1"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    process = start(killed, *overrides, config=SIGLIP)
    while process.poll() is None and not (killed / "last_checkpoint").exists():
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert not (killed / "model_final.pth").exists()
    for folder in (whole, killed):
        cfg = load_config(SIGLIP, [*overrides, f"OUTPUT_DIR={folder}"])
        run_config(cfg, resume=True)
    assert_same_weights(weights(killed), weights(whole))
    assert (whole / "model_final.pth").stat().st_size < 10e6

    assert main(["export", "--run", str(whole), "--output", str(tmp_path / "out")]) == 0
    exported, model = alone(tmp_path / "out", file, real_data), restore_model(config_of_run(whole))
    assert exported["recalls"].items() <= results(whole)["retrieval"]["val"].items()
    with torch.no_grad(), build_test_loader(cfg, "retrieval", "val") as loader:
        batch = next(iter(loader))
        rows = [batch["keys"].index(str(image["id"])) for image in json.loads(file.read_text())["images"]]
        inputs = {name: values[rows] for name, values in batch["inputs"].items()}
        trained = model.model(**inputs, return_loss=True)
        published = hf.AutoModel.from_pretrained(cfg.MODEL.PATH)(**inputs, return_loss=True)
    torch.testing.assert_close(torch.tensor(exported["scores"]), trained.logits_per_text, atol=1e-3, rtol=0)
    assert trained.loss < published.loss / 2


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_smolvlm_learns_and_its_export_writes_the_same_caption(real_data, tmp_path):
    overrides, _ = few_pictures(real_data, tmp_path, "caption", 1)
    cfg = load_config(SMOLVLM, [*overrides, "SOLVER.MAX_ITER=2", f"OUTPUT_DIR={tmp_path / 'run'}"])
    run_config(cfg)
    assert main(["export", "--run", cfg.OUTPUT_DIR, "--output", str(tmp_path / "out"), "--merge-lora"]) == 0
    exported = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    published = hf.AutoModelForImageTextToText.from_pretrained(cfg.MODEL.PATH, dtype="float32")
    processor = hf.AutoProcessor.from_pretrained(tmp_path / "out")
    with torch.no_grad(), build_train_loader(cfg) as loader:
        _, batch = next(loader)
        assert exported(**batch["inputs"]).loss < published(**batch["inputs"]).loss - 0.1
    image = Image.open(real_data / f"coco-mini/val2017/{int(batch['keys'][0]):012d}.jpg")
    content = [{"type": "image"}, {"type": "text", "text": cfg.TASKS.caption.TYPE.PROMPT}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(images=[image], text=prompt, return_tensors="pt")
    ids = exported.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
    (ours,) = json.loads((tmp_path / "run/predictions/caption/val/captions.json").read_text())
    assert ours["caption"] == processor.decode(ids, skip_special_tokens=True).strip() != ""
