"""A config for each head of the reference model, and for each objective of `HuggingFaceModel`."""

import numpy as np

from tests.modeling.huggingface import runs
from tests.packing import rows
from tests.processing import chats
from tests.text.vocabularies import BERT, write_bert
from uniloader import Record, get_cfg

RESIZED = [{"NAME": "Resize", "SIZE": 32}, "Normalize"]
OTHER_STATISTICS = [{"NAME": "Normalize", "MEAN": 0.5, "STD": 0.5}]
OUTPUTS = {"frames": {"WIDTH": 16, "HEIGHT": 16, "COLOR_SPACE": "YCbCr"}}
# The task's TYPE and further keys. Without TRANSFORMS, the images of a batch differ in size.
HEADS = {
    "caption": ("Caption", {}),
    "caption of resized images": ("Caption", {"TRANSFORMS": RESIZED}),
    "caption of clips": ("Caption", {"clips": True, "TRANSFORMS": [{"NAME": "SampleFrames"}, *RESIZED]}),
    "retrieval": ("Retrieval", {"TRANSFORMS": OTHER_STATISTICS}),
    "classification": ("Classification", {"labels": True}),
    "masked words": ({"NAME": "MaskedLM", "MASK_PROB": 0.5}, {}),
    "masked answer": ("Vqa", {}),
    "matching": ("Matching", {}),
    "multiple choice": ("MultipleChoice", {}),
    "referring expression": ("ReferringExpression", {}),
    "PredCls": ("SceneGraph", {"HEAD": {"FREQUENCY_PRIOR": True}}),
    "SGCls": ({"NAME": "SceneGraph", "MODE": "SGCls"}, {}),
    "SGDet": ({"NAME": "SceneGraph", "MODE": "SGDet"}, {"HEAD": {"DIM": 16, "MAX_OBJECTS": 4}}),
    "super-resolution": ("FrameSequence", {"clips": True}),
    "super-resolution of an output": (
        {"NAME": "FrameSequence", "OUTPUTS": OUTPUTS},
        {"clips": True, "TRANSFORMS": []},
    ),
}
# The name in `tiny_models`, the task's TYPE, and whether it packs.
PUBLISHED = {
    "clip": ("clip", "Retrieval", False),
    "siglip": ("siglip", "Retrieval", False),
    "vit": ("vit", "Classification", False),
    "bert": ("bert", {**runs.MASKED_LM, "MASK_PROB": 0.5}, False),
    "git": ("git", runs.SHORT_CAPTION, False),
    "vit_gpt2": ("vit_gpt2", runs.SHORT_CAPTION, False),
    **{
        f"{name}{', packed' * packs}": (name, "Chat", packs)
        for name in ("llama", "llava", "smolvlm", "qwen_vl")
        for packs in (False, True)
    },
}


def records(clips=False, labels=False):
    made = []
    for key in range(8):
        shape = (32 + 16 * (key % 2), 48, 3)
        frames = np.random.default_rng(key).integers(0, 256, (3, *shape), dtype=np.uint8)
        fields = {
            "captions": [" ".join(["a", "cat", "dog", "b", "c"][: 2 + key % 4])],
            "question": "a b ?",
            "choices": ["cat", "dog", "a"][: 2 + key % 2],
            "answer": key % 2,
            "referent": key % 2,
            "boxes": np.array([[2, 2, 20, 30], [24, 8, 44, 28], [4, 4, 12, 12]][: 2 + key % 2]),
            "labels": np.array([1, 2, 1][: 2 + key % 2]),
            "relations": np.array([[0, 1, 1 + key % 2]]),
        }
        media = {"video": frames} if clips else {"image": frames[0]}
        made.append((frames[0], key % 3) if labels else Record(key=key, **media, **fields))
    return made


def head_config(folder, name, **more):
    """One task `t`, for one of `HEADS`."""
    kind, keys = HEADS[name]
    data = records(keys.get("clips"), keys.get("labels"))
    task = {"TYPE": kind, "TRAIN": data, "TEST": {"val": data}, "BATCH_SIZE": 4, "TRANSFORMS": ["Normalize"]}
    cfg = get_cfg()
    cfg.TASKS = {"t": task | {key: value for key, value in keys.items() if key.isupper()}}
    cfg.merge_from_other_cfg(
        {
            "OUTPUT_DIR": str(folder / "run"),
            "TOKENIZER": {"PATH": write_bert(folder / "bert", [*BERT, "answer", ":"])},
            "DATALOADER": {"NUM_WORKERS": 0},
            "SOLVER": {"MAX_ITER": 4},
        }
    )
    cfg.merge_from_other_cfg(more)
    return cfg


def published_config(folder, name, tiny, **more):
    """One task `t`, for one of `PUBLISHED`. `tiny` is that fixture."""
    model, kind, packs = PUBLISHED[name]
    if kind == "Chat":
        talks = rows.conversations(8, most_images=0 if model == "llama" else 2)
        make = rows.config if packs else chats.config
        cfg = make(folder, tiny(model), talks, task={"BATCH_SIZE": 2, "TEST": {}}, SOLVER={"MAX_ITER": 4})
    else:
        cfg = runs.config(folder, str(tiny(model)), kind)
    cfg.merge_from_other_cfg(more)
    return cfg
