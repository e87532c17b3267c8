"""The video recipes in configs/, with their data paths unchanged, on a few clips and a tiny model."""

import json
import shutil

import pytest
import torch

from tests.io.video.painted import sequential_frames, write_frames, write_video
from tests.loader.video.setups import bert, captioned, config, evaluation_batches, frame_cells
from tests.recipes.test_image_text import TEXTS, recipe, train, write
from tests.text.vocabularies import MASK, PAD, ids
from uniloader import ConfigError, DataError, build_test_loader, build_train_loader
from uniloader.cli import main
from uniloader.config import HEADS
from uniloader.evaluation import psnr
from uniloader.loader.run_setup import RunSetup


def draw_msrvtt(root):
    for number in range(4):
        write_video(root / f"msrvtt/videos/video{number}.mp4", 10 + number)
    rows = "".join(f"ret{i},msr{i},video{i},{text}\n" for i, text in enumerate(TEXTS))
    for name in ("train.csv", "MSRVTT_JSFUSION_test.csv"):
        write(root / "msrvtt" / name, "key,vid_key,video_id,sentence\n" + rows)


def test_msrvtt_retrieval(tmp_path):
    draw_msrvtt(tmp_path)
    small = [f"TASKS.retrieval.TRANSFORMS.{i}.SIZE=32" for i in (1, 2)]
    cfg = recipe(
        "msrvtt_retrieval.yaml", tmp_path, *small, f"TOKENIZER.PATH={bert(tmp_path)}", "SOLVER.MAX_ITER=2"
    )
    assert train(cfg)["retrieval"]["test"]["t2i_R@5"] == 100


def draw_lavender(root):
    for dataset, frames in {"webvid2.5m": 5, "cc3m": 1}.items():
        rows = "".join(f"v{i}\t{frame_cells(range(i, i + frames))}\n" for i in range(8))
        for part in ("train_0", "val"):
            write(root / f"lavender/{dataset}_{part}.tsv", rows)
        captions = {f"v{i}": [" ".join([TEXTS[i % 4]] * 5)] for i in range(8)}
        write(root / f"lavender/txt_{dataset}.json", json.dumps({"train": captions, "val": captions}))


def test_lavenders_mixture_of_videos_and_pictures(tmp_path):
    draw_lavender(tmp_path)
    chains = ("TASK_DEFAULTS", "TASKS.image_mlm", "TASKS.image_matching")
    small = [f"{chain}.TRANSFORMS.{i}.SIZE=32" for chain in chains for i in (1, 2)]
    even = ["TASKS.video_mlm.WEIGHT=1", "TASKS.video_matching.WEIGHT=1", "SOLVER.MAX_ITER=12"]
    cfg = recipe("lavender.yaml", tmp_path, *small, *even, f"TOKENIZER.PATH={bert(tmp_path)}")
    with build_train_loader(cfg) as loader:
        shapes = {name: batch["images"].shape[:2] for name, batch in (next(loader) for _ in range(12))}
    assert shapes == {name: (2, 4) if "video" in name else (8, 1) for name in cfg.TASKS}
    assert set(train(cfg)) == {"video_mlm", "video_matching"}


QA_TOTALS = {"msvd_qa": 13157, "msrvtt_qa": 72821, "tgif_frame": 13691, "lsmdc_fib": 30349}


def draw_lavender_qa(root):
    """Each way to name an answer: `vocab`, `answer_text` with or without a table, and `ans2label`."""
    words = ["dog", "cat", "dog", "dogs run"]
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    tables = {"msvd_qa": {"vocab": [*numbers]}, "msrvtt_qa": {}}
    for task in QA_TOTALS:
        rows = "".join(f"v{i}\t{{}}\t{frame_cells(range(i, i + 5))}\n" for i in range(4))
        write(root / f"lavender/img_{task.partition('_')[0]}.tsv", rows)
        question = "a [MASK] runs" if task == "lsmdc_fib" else "a b?"
        items = [
            {"video": f"v{i}", "question": question, "answer": numbers[word]}
            | ({"answer_text": word} if task in ("msrvtt_qa", "tgif_frame") else {})
            for i, word in enumerate(words)
        ]
        document = dict.fromkeys(["train", "val", "test"], items) | tables.get(task, {"ans2label": numbers})
        write(root / f"lavender/txt_{task.replace('_', '-')}.json", json.dumps(document))


def lavender_qa(root, *overrides):
    small = [f"TASK_DEFAULTS.TRANSFORMS.{i}.SIZE=32" for i in (1, 2)]
    return recipe("lavender_qa.yaml", root, *small, f"TOKENIZER.PATH={bert(root)}", *overrides)


def test_lavenders_questions_are_laid_out_as_it_does(tmp_path):
    draw_lavender_qa(tmp_path)
    for task in QA_TOTALS:
        batches = list(build_test_loader(lavender_qa(tmp_path), task, "test"))
        text, width = "[CLS] a b ? [UNK] [UNK] [MASK] [SEP]", 30  # this vocabulary lacks "answer" and ":"
        if task == "lsmdc_fib":
            text, width = "[CLS] a [MASK] run ##s [SEP]", 25
        assert batches[0]["images"].shape == (2, 5, 3, 32, 32)
        assert batches[0]["input_ids"].tolist() == [(ids(text) + [PAD] * width)[:width]] * 2
        labels = [
            label for batch in batches for label in batch["labels"][batch["input_ids"] == MASK].tolist()
        ]
        assert labels == [*ids("dog cat dog"), -100]


def test_lavenders_test_scores_are_out_of_the_published_totals(tmp_path):
    draw_lavender_qa(tmp_path)
    document = json.loads((file := tmp_path / "lavender/txt_msvd-qa.json").read_text())
    document["test"].append({"video": "lost", "question": "a?", "answer": 0})
    file.write_text(json.dumps(document))
    results = train(lavender_qa(tmp_path, "SOLVER.MAX_ITER=24", "SOLVER.BASE_LR=1e-2"))
    assert "tgif_frame has ignored 1 of the" in (tmp_path / "out/log.txt").read_text()
    assert results["msvd_qa"]["test"].pop("skipped_samples") == 1
    for task, total in QA_TOTALS.items():
        val, test = results[task]["val"], results[task]["test"]
        assert val == {"top1": val["top1"], "top5": 75, "unknown_answers": 1}
        scaled = {name: pytest.approx(val[name] * 4 / total) for name in ("top1", "top5")}
        assert test == {**scaled, "unknown_answers": 1, "absent_questions": total - 4}


def test_the_commands_work_on_lavenders_questions(tmp_path, capsys):
    draw_lavender_qa(tmp_path)
    cfg = lavender_qa(tmp_path, "SOLVER.MAX_ITER=4")
    cfg.DATALOADER.MIXER = "RoundRobinMixer"
    write(file := tmp_path / "tiny.yaml", cfg.dump())
    assert main(["check", "--config-file", str(file)]) == 0
    assert main(["preview", "--config-file", str(file), "--output", str(tmp_path / "preview.html")]) == 0
    assert "[mask] → <b>dog</b>" in (tmp_path / "preview.html").read_text()
    train(cfg)
    replay = ["replay", "--run", cfg.OUTPUT_DIR, "--step", "1", "--output", str(tmp_path / "replay.html")]
    assert main(replay) == 0
    assert "[mask]" in (tmp_path / "replay.html").read_text()

    shutil.rmtree(tmp_path / "lavender")
    clip = write_video(tmp_path / "clip.mp4", 7)
    capsys.readouterr()
    assert main(["predict", "--run", cfg.OUTPUT_DIR, "--task", "msvd_qa", "--text", "a b?", str(clip)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result) == ["key", "answer", "candidates", "token_ids", "probabilities"]
    assert (len(result["candidates"]), result["answer"]) == (5, result["candidates"][0])


def test_captioning_takes_clips(tmp_path):
    cfg = config(tmp_path, captioned(tmp_path, [9, 12]), "SOLVER.MAX_ITER", 2, TYPE="Caption")
    assert "CIDEr" in train(cfg)["t"]["val"]


def test_multiple_choice_takes_clips(tmp_path):
    write(tmp_path / "img.tsv", "".join(f"v{i}\t{frame_cells(range(i, i + 5))}\n" for i in range(2)))
    options = {"question": "a dog", "option_0": "dogs run", "option_1": "a cat"}
    items = [{"video": f"v{i}", "answer": i, **options} for i in range(2)]
    write(tmp_path / "txt.json", json.dumps({"train": items, "val": items}))
    data = {"NAME": "TsvVideoText", "FILES": "img.tsv", "ANNOTATIONS": "txt.json"}
    cfg = config(tmp_path, data, "SOLVER.MAX_ITER", 2, TYPE="MultipleChoice")
    assert evaluation_batches(cfg)[0]["images"].shape[:2] == (2, 4)
    assert train(cfg)["t"]["val"]["accuracy"] in (0, 50, 100)


def draw_nvvl(root):
    for split in ("train", "val"):
        video = write_video(root / f"nvvl/videos/{split}/a.mp4", 6)
        write_frames(root / f"nvvl/frames/{split}/a", sequential_frames(video))


def test_nvvl_from_videos_or_from_frames(tmp_path):
    draw_nvvl(tmp_path)
    crop = "TASKS.super_resolution.TYPE.OUTPUTS.frames"
    small = [f"{crop}.WIDTH=64", f"{crop}.HEIGHT=40", f"{crop}.SIZE_MULTIPLE=16", "SOLVER.MAX_ITER=60"]
    small.append("TASKS.super_resolution.BATCH_SIZE=2")
    from_videos, from_frames = (
        train(
            recipe(
                "nvvl_super_resolution.yaml",
                tmp_path,
                *small,
                f"DATASETS.clips={source}",
                f"OUTPUT_DIR={tmp_path / source}",
            )
        )
        for source in ("videos", "frames")
    )
    assert from_videos == from_frames
    scores = from_videos["super_resolution"]["val"]
    assert scores["PSNR"] > scores["bicubic_PSNR"] > 15
    with pytest.raises(ConfigError, match="there is no dataset tapes"):
        build_train_loader(recipe("nvvl_super_resolution.yaml", tmp_path, "DATASETS.clips=tapes"))


@pytest.mark.parametrize(
    "task",
    [
        {},
        {"TRANSFORMS": ["Normalize"]},
        {
            "TYPE": {
                "NAME": "FrameSequence",
                "OUTPUTS": {"a": {"NORMALIZED": True, "DIMENSION_ORDER": "whfc"}},
            }
        },
    ],
)
def test_the_head_aims_at_the_middle_frame_in_any_form(tmp_path, task):
    frames = list(sequential_frames(write_video(tmp_path / "a.mp4", 4)))
    cfg = config(tmp_path, {"NAME": "VideoFolder", "ROOT": "."}, **task)
    outputs = RunSetup(cfg).task("t").build_from_key(HEADS, "HEAD").predict(evaluation_batches(cfg)[0])
    assert torch.allclose(
        outputs["targets"][0], torch.tensor(frames[1].copy()).movedim(-1, 0) / 255, atol=1e-5
    )


def test_psnr():
    assert psnr([0.1, 0.9], [0, 1]) == pytest.approx(20)
    assert psnr([1.5], [1]) == 100
    with pytest.raises(DataError, match="shape"):
        psnr([0], [0, 0])
