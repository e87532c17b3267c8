"""The zero-shot recipe on objects cut from COCO's pictures, against transformers alone."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from uniloader.cli import main
from uniloader.config.arguments import load_config

RECIPE = str(Path(__file__).parents[2] / "configs/siglip_zero_shot.yaml")


def cut_out_objects(coco, root, classes=12, each=4):
    """Write the largest objects of the commonest classes into class folders, and return the files."""
    instances = json.loads((coco / "annotations/instances_val2017.json").read_text())
    files = {image["id"]: coco / "val2017" / image["file_name"] for image in instances["images"]}
    names = {category["id"]: category["name"] for category in instances["categories"]}
    by_class = defaultdict(list)
    for entry in sorted(instances["annotations"], key=lambda entry: -entry["area"]):
        if not entry["iscrowd"] and min(entry["bbox"][2:]) >= 32 and files[entry["image_id"]].exists():
            by_class[names[entry["category_id"]]].append(entry)
    for name in sorted(by_class, key=lambda name: -len(by_class[name]))[:classes]:
        (folder := root / name.replace(" ", "_")).mkdir(parents=True)
        for entry in by_class[name][: each - len(name) % 2]:  # unequal, or two metrics would be one
            x, y, width, height = entry["bbox"]
            image = Image.open(files[entry["image_id"]]).convert("RGB")
            image.crop((x, y, x + width, y + height)).save(folder / f"{entry['id']}.png")
    return sorted(root.glob("*/*.png"))


@torch.no_grad()
def by_transformers(path, files, names, templates):
    from transformers import AutoModel, AutoProcessor

    model, processor = AutoModel.from_pretrained(path), AutoProcessor.from_pretrained(path)
    texts = [template.format(name.replace("_", " ")) for name in names for template in templates]
    images = [Image.open(file) for file in files]
    outputs = model(**processor(text=texts, images=images, padding="max_length", return_tensors="pt"))
    means = torch.nn.functional.normalize(outputs.text_embeds.view(len(names), len(templates), -1).mean(1))
    return model.logit_scale.exp() * outputs.image_embeds @ means.T


@pytest.mark.slow
def test_siglip_scores_and_predicts_as_with_transformers_alone(real_data, tmp_path, capsys):
    files = cut_out_objects(real_data / "coco-mini", tmp_path / "classes/val")
    names, cfg = sorted({file.parent.name for file in files}), load_config(RECIPE)
    logits = by_transformers(cfg.MODEL.PATH, files, names, cfg.TASKS.classes.TYPE.TEMPLATES)
    labels = torch.tensor([names.index(file.parent.name) for file in files])
    hits = (logits.topk(5).indices == labels[:, None]).double()
    expected = {
        "top1": 100 * hits[:, 0].mean().item(),
        "top5": 100 * hits.sum(1).mean().item(),
        "mean_per_class": 100 * np.mean([hits[labels == n, 0].mean() for n in range(len(names))]),
    }

    arguments = ["--config-file", RECIPE, f"DATA_ROOT={tmp_path}", f"OUTPUT_DIR={tmp_path / 'run'}"]
    assert main(["train", "--eval-only", *arguments]) == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["classes"]["val"] == pytest.approx(
        expected
    )
    assert expected["top1"] > 50

    capsys.readouterr()
    assert main(["predict", *arguments, *map(str, files[::16])]) == 0
    for line, own in zip(capsys.readouterr().out.splitlines(), logits[::16], strict=True):
        result, best = json.loads(line), own.softmax(0).topk(5)
        assert result["classes"] == [names[n] for n in best.indices]
        assert result["probabilities"] == pytest.approx(best.values.tolist(), abs=1e-3)
