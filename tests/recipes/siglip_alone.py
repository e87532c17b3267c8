"""Prints the recalls of a SigLIP on COCO's files, with transformers alone: MODEL ANNOTATIONS IMAGES."""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

path, annotations, folder = sys.argv[1:]
coco = json.loads(Path(annotations).read_text())
model, processor = AutoModel.from_pretrained(path), AutoProcessor.from_pretrained(path)
images = [Image.open(Path(folder, image["file_name"])).convert("RGB") for image in coco["images"]]
texts = [entry["caption"] for entry in coco["annotations"]]
right = torch.tensor([[a["image_id"] == i["id"] for i in coco["images"]] for a in coco["annotations"]])
with torch.no_grad():
    inputs = processor(images=images, text=texts, padding="max_length", truncation=True, return_tensors="pt")
    scores = model(**inputs).logits_per_text
recalls = {}
for name, (own, hits) in {"t2i": (scores, right), "i2t": (scores.T, right.T)}.items():
    ranks = hits.gather(1, own.argsort(1, descending=True)).int().argmax(1)
    recalls |= {f"{name}_R@{k}": 100 * (ranks < k).double().mean().item() for k in (1, 5, 10)}
assert "uniloader" not in sys.modules
print(json.dumps({"recalls": recalls, "scores": scores.tolist()}))
