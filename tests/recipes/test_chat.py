"""The recipes of chat models: with tiny ones on their layouts, and with SmolVLM on real files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.io.video.painted import write_video
from tests.recipes.test_image_text import CONFIGS, jpeg, write
from uniloader import build_train_loader
from uniloader.cli import main
from uniloader.config.arguments import load_config
from uniloader.engine import run_config
from uniloader.engine.restore import config_of_run, restore_model
from uniloader.modeling import build_model

QUESTIONS, PICTURES = "vqa-coco-mini/vqav2_questions.json", "coco-mini/train2017"


def write_layouts(root):
    def chats(kind, name):
        turns = [{"from": "human", "value": f"<{kind}>\na"}, {"from": "gpt", "value": "cat"}]
        return [{"id": n, kind: name.format(n), "conversations": turns} for n in range(2)]

    text = {"id": "a", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "dog"}]}
    questions = [{"question_id": n, "image_id": n, "question": "a"} for n in range(2)]
    answers = [own | {"answers": [{"answer": "cat"}] * 10} for own in questions]
    coco = {
        "images": [{"id": n, "file_name": f"{n:012d}.jpg"} for n in range(2)],
        "annotations": [{"id": n, "image_id": n, "caption": "a cat"} for n in range(2)],
    }
    documents = {
        "llava/llava_instruct_150k.json": chats("image", "{:012d}.jpg"),
        "llava_v1_5_mix665k.json": [*chats("image", "coco/train2017/{:012d}.jpg"), text, text],
        "images.json": chats("image", "coco/train2017/{:012d}.jpg"),
        "videos.json": chats("video", "{}.mp4"),
        "coco/annotations/captions_train2017.json": coco,
        "coco/annotations/captions_val2017.json": coco,
        "vqa/v2_OpenEnded_mscoco_train2014_questions.json": {
            "data_subtype": "train2014",
            "questions": questions,
        },
        "vqa/v2_mscoco_train2014_annotations.json": {"annotations": answers},
        "vqa/v2_OpenEnded_mscoco_test2015_questions.json": {
            "data_subtype": "test2015",
            "questions": questions,
        },
    }
    for name, document in documents.items():
        write(root / name, json.dumps(document))
    for n in range(2):
        write_video(root / f"{n}.mp4", 20 + 30 * n)
        for prefix in ("train2017/", "val2017/", "test2015/COCO_test2015_"):
            write(root / f"coco/{prefix}{n:012d}.jpg", jpeg(n))


@pytest.mark.parametrize(
    ("name", "stand_in", "files"),
    [
        ("smolvlm_mixture", "smolvlm", ["captions.json"]),
        ("llava_1_5", "llava", ["vqa_answers.json"]),
        ("qwen_vl_video", "qwen_vl", []),
    ],
)
def test_a_recipe_trains_each_of_its_tasks(name, stand_in, files, tiny, tmp_path):
    write_layouts(tmp_path)
    places = [f"DATA_ROOT={tmp_path}", f"OUTPUT_DIR={tmp_path / 'run'}", f"MODEL.PATH={tiny(stand_in)}"]
    cfg = load_config(
        CONFIGS / f"{name}.yaml", [*places, "DATALOADER.NUM_WORKERS=0", "SOLVER.WARMUP_ITERS=0"]
    )
    cfg.defrost()
    cfg.DATALOADER.MIXER, cfg.SOLVER.MAX_ITER = {"NAME": "RoundRobinMixer"}, 4
    for task in cfg.TASKS.values():
        task.BATCH_SIZE = 2
    run_config(cfg)
    logged = (tmp_path / "run/metrics.json").read_text()
    assert all(f'"{task}/loss_' in logged for task, entry in cfg.TASKS.items() if "TRAIN" in entry)
    assert [file.name for file in (tmp_path / "run").glob("predictions/*/*/*")] == files
    assert not list(tmp_path.glob("run/bad_samples*"))


def with_questions(recipe, real_data, output, *overrides):
    """The recipe, scored on the real questions in place of its own test sets."""
    questions = {"NAME": "VqaQuestions", "QUESTIONS": QUESTIONS, "IMAGE_ROOT": PICTURES}
    questions["ANNOTATIONS"] = QUESTIONS.replace("questions", "annotations")
    task = {"TYPE": {"NAME": "Vqa", "GENERATE": {"MAX_NEW_TOKENS": 10}}, "TEST": {"val": questions}}
    own = [f"TASKS.vqa={json.dumps(task | {'BATCH_SIZE': 8})}", "TASKS.caption.TEST=null"]
    return [
        "--config-file",
        str(CONFIGS / recipe),
        f"DATA_ROOT={real_data}",
        f"OUTPUT_DIR={output}",
        *own,
        *overrides,
    ]


def assert_answers_as_alone(run, model, real_data):
    script = Path(__file__).with_name("smolvlm_alone.py")
    command = [sys.executable, script, model, real_data / QUESTIONS, real_data / PICTURES]
    alone = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert json.loads((run / "predictions/vqa/val/vqa_answers.json").read_text()) == alone
    assert len(alone) == 39
    assert len({entry["answer"] for entry in alone}) > 10


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_smolvlm_answers_as_with_transformers_alone(real_data, tmp_path):
    assert main(["train", "--eval-only", *with_questions("smolvlm_lora.yaml", real_data, tmp_path)]) == 0
    assert_answers_as_alone(tmp_path, "HuggingFaceTB/SmolVLM-256M-Instruct", real_data)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_tuned_smolvlm_has_a_lower_held_out_loss_and_its_export_answers_alike(real_data, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    arguments = with_questions(
        "smolvlm_lora.yaml", real_data, run, "SOLVER.MAX_ITER=30", "TASKS.caption.BATCH_SIZE=2"
    )
    assert main(["train", *arguments]) == 0
    cfg = load_config(CONFIGS / "smolvlm_lora.yaml", [f"DATA_ROOT={real_data}", f"OUTPUT_DIR={tmp_path}"])
    cfg.defrost()
    cfg.TASKS.caption.update(TRAIN=cfg.TASKS.caption.TEST.val, SAMPLER="SequentialSampler")
    with build_train_loader(cfg) as loader:
        held_out = [next(loader)[1] for _ in range(5)]
    assert len({key for batch in held_out for key in batch["keys"]}) == 20

    @torch.no_grad()
    def loss_of(model):
        sums, counts = zip(
            *(model.eval()("caption", batch)["loss_caption"] for batch in held_out), strict=True
        )
        return float(sum(sums) / sum(counts))

    before, after = loss_of(build_model(cfg)), loss_of(restore_model(config_of_run(run)))
    print(f"The held-out loss goes from {before:.3f} to {after:.3f}.")
    assert after < before - 0.1
    assert main(["export", "--run", str(run), "--output", str(out), "--merge-lora"]) == 0
    assert_answers_as_alone(run, out, real_data)


def test_a_run_says_once_how_it_reads_a_test_set(tiny, tmp_path):
    write_layouts(tmp_path)
    places = [f"DATA_ROOT={tmp_path}", f"OUTPUT_DIR={tmp_path / 'run'}", f"MODEL.PATH={tiny('llava')}"]
    small = [
        "DATALOADER.NUM_WORKERS=0",
        "TASKS.chat.BATCH_SIZE=2",
        "TEST.EVAL_PERIOD=1",
        "SOLVER.WARMUP_ITERS=0",
    ]
    run_config(load_config(CONFIGS / "llava_1_5.yaml", [*places, *small]))
    assert (tmp_path / "run/log.txt").read_text().count("has the form of VQAv2") == 1
