"""Configs of a HuggingFaceModel over four images."""

import torch

from tests.processing import data
from uniloader import build_test_loader, build_train_loader
from uniloader.modeling import build_model

CLASSES = ["cat", "dog", "bird"]
LORA = {"R": 2, "TARGET_MODULES": ["q_proj", "v_proj"]}
MASKED_LM = {"NAME": "MaskedLM", "USE_IMAGE": False}
ZERO_SHOT = {"NAME": "Classification", "TEMPLATES": ["a photo of a {}", "the {}"]}
SHORT_CAPTION = {"NAME": "Caption", "GENERATE": {"MAX_NEW_TOKENS": 5}}


def config(folder, path, kind, model=(), **more):
    """One task `t` of the type `kind`. The dataset `classes` has the same images, in folders."""
    folder.mkdir(exist_ok=True)
    cfg = data.config(folder, path, kind)
    cfg.PROCESSOR = None
    for key in range(4):
        (own := folder / "classes" / CLASSES[key % 3]).mkdir(parents=True, exist_ok=True)
        (own / f"{key}.png").write_bytes((folder / f"{key}.png").read_bytes())
    cfg.DATASETS.classes = {"NAME": "ImageFolder", "ROOT": "classes"}
    if "Classification" in str(kind):
        cfg.TASKS.t.update(TRAIN="classes", TEST={"val": "classes"})
    solver = {"MAX_ITER": 4, "CHECKPOINT_PERIOD": 2, "BASE_LR": 0.02}
    cfg.merge_from_other_cfg(
        {"MODEL": {"NAME": "HuggingFaceModel", "PATH": path, **dict(model)}, "SOLVER": solver}
    )
    cfg.merge_from_other_cfg(more)
    return cfg


def model_of(cfg):
    torch.manual_seed(0)
    return build_model(cfg).eval()


def train_batch(cfg):
    with build_train_loader(cfg, rank=0, world_size=1) as loader:
        return next(loader)[1]


def evaluation_batch(cfg, task="t"):
    with build_test_loader(cfg, task, "val") as loader:
        return next(iter(loader))


def mean_loss(model, batch):
    ((total, count),) = model("t", batch).values()
    return total / count


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}
