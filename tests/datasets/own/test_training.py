"""A detectron2 function, a torchvision ImageFolder and a `save_to_disk` folder, in a user's few lines."""

import json
import multiprocessing
import os
import sys
from subprocess import PIPE, Popen

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import random_split

from tests.datasets.own.data import CLASSES, config_of, load_dicts
from tests.engine.runs import ROOT, finish
from tests.loader.parts import AUGMENT, stream
from uniloader import DataError, build_train_loader, get_cfg
from uniloader.cli import main
from uniloader.engine import run_config

USERS_LINES = {
    "detectron2": """
from uniloader import DATASETS
DATASETS.register("my_train", lambda: load_dicts(photos), thing_classes=CLASSES)
cfg.TASKS["detectron2"] = {"TRAIN": "my_train"}
""",
    "torchvision": """
from torchvision.datasets import ImageFolder
cfg.TASKS["torchvision"] = {"TRAIN": ImageFolder(photos)}
""",
    "saved": """
cfg.TASKS["saved"] = {"TRAIN": {"NAME": "HuggingFaceDataset", "PATH": f"{photos}-saved"}}
""",
}
SETTINGS = {
    "TASK_DEFAULTS": {
        "TYPE": "Classification",
        "BATCH_SIZE": 6,
        "TRANSFORMS": [{"NAME": "RandomResizedCrop", "SIZE": 16, "SCALE": [0.9, 1]}, "Normalize"],
    },
    "SOLVER": {"MAX_ITER": 6, "WARMUP_ITERS": 0},
    "MODEL": {"DETERMINISTIC": True},
}


@pytest.fixture
def photos(photos):
    import datasets

    files = sorted(photos.glob("*/*"))
    rows = {
        "image": [{"bytes": f.read_bytes(), "path": f.name} for f in files],
        "label": sorted([0, 1, 2] * 4),
    }
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    datasets.Dataset.from_dict(rows, features).save_to_disk(f"{photos}-saved")
    return photos


def follow(form, cfg, photos):
    exec(USERS_LINES[form], {"cfg": cfg, "photos": photos, "load_dicts": load_dicts, "CLASSES": CLASSES})


@pytest.mark.parametrize("form", USERS_LINES)
def test_the_stream_is_the_same_on_one_rank_and_on_three_with_forked_workers(form, tmp_path, photos):
    cfg = config_of(tmp_path, None)
    cfg.TASKS, cfg.TASK_DEFAULTS = {}, {"TYPE": "Echo", "BATCH_SIZE": 6, "TRANSFORMS": AUGMENT}
    follow(form, cfg, photos)
    alone = stream(cfg, 5)
    assert len({sample[0] for _, batch in alone[:2] for sample in batch}) == 12
    cfg.DATALOADER.merge({"NUM_WORKERS": 2, "START_METHOD": "fork"})
    assert stream(cfg, 5, world_size=3) == alone


@pytest.mark.parametrize("form", USERS_LINES)
def test_a_classifier_learns(form, tmp_path, photos):
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        SETTINGS | {"OUTPUT_DIR": str(tmp_path / "run"), "DATALOADER": {"NUM_WORKERS": 0}}
    )
    cfg.SOLVER.merge({"MAX_ITER": 30, "BASE_LR": 3e-3})
    follow(form, cfg, photos)
    cfg.TASKS[form].TEST = {"val": cfg.TASKS[form].TRAIN}
    assert run_config(cfg)[form]["val"]["top1"] > 90


SCRIPT = """
import sys, torch
from tests.datasets.own.data import CLASSES, load_dicts
from uniloader import get_cfg
from uniloader.engine import DefaultTrainer, default_argument_parser, launch, prepare_run
from uniloader.utils import comm

def main(photos, out, method):
    cfg = get_cfg()
    cfg.merge_from_other_cfg({settings})
    cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS, cfg.DATALOADER.START_METHOD = out, 1, method
{lines}
    trainer, seen = DefaultTrainer(prepare_run(cfg, default_argument_parser().parse_args([]))), []

    def watch(model, arguments):
        name, batch = arguments
        seen.append([name, batch["keys"], batch["labels"].clone(), batch["images"].clone()])

    trainer.model.register_forward_pre_hook(watch)
    trainer.resume_or_load(False)
    trainer.train()
    torch.save(seen, f"{{out}}/{{comm.get_rank()}}.pt")

if __name__ == "__main__":
    launch(main, int(sys.argv[1]), args=tuple(sys.argv[2:]))
"""


@pytest.mark.slow
def test_a_script_trains_alike_on_one_rank_that_forks_and_on_three_that_spawn(tmp_path, photos):
    lines = "".join(USERS_LINES.values()).replace("\n", "\n    ")
    (tmp_path / "train.py").write_text(SCRIPT.format(settings=SETTINGS, lines=lines))

    def train(ranks, method):
        command = [sys.executable, "-m", "train", str(ranks), photos, tmp_path / method, method]
        env = {**os.environ, "PYTHONPATH": f"{ROOT}:{tmp_path}"}
        finish(Popen(command, env=env, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True))
        steps = zip(*(torch.load(tmp_path / method / f"{rank}.pt") for rank in range(ranks)), strict=True)
        return [
            [
                (name, *sample)
                for name, keys, labels, images in step
                for sample in zip(keys, labels.tolist(), images.tolist(), strict=True)
            ]
            for step in steps
        ]

    alone = train(1, "fork")
    assert {step[0][0] for step in alone} == USERS_LINES.keys()
    assert train(3, "spawn") == alone


def test_the_commands_work_on_registered_data(tmp_path, photos, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from torchvision.datasets import ImageFolder\n"
        "from tests.datasets.own.data import CLASSES, load_dicts\n"
        "from uniloader import DATASETS\n"
        f"DATASETS.register('dicts', lambda: load_dicts('{photos}'), thing_classes=CLASSES)\n"
        f"DATASETS.register('folder', lambda: ImageFolder('{photos}', transform=lambda image: image))\n"
    )
    data = {"a": "dicts", "b": "folder", "c": {"NAME": "HuggingFaceDataset", "PATH": f"{photos}-saved"}}
    more = {"IMPORTS": ["mine.py"], "OUTPUT_DIR": str(tmp_path / "run"), "DATALOADER": {"NUM_WORKERS": 0}}
    more["TASKS"] = {name: {"TRAIN": entry} for name, entry in data.items()}
    (config := tmp_path / "mine.yaml").write_text(json.dumps(SETTINGS | more))
    for command in (["train"], ["check"], ["preview"], ["bench", "--seconds", "0.1"]):
        assert main([*command, "--config-file", str(config)]) == 0, command
    assert main(["replay", "--run", str(tmp_path / "run"), "--step", "2"]) == 0
    (photos / "cat/1.png").write_bytes(b"no picture")
    capsys.readouterr()
    assert main(["check", "--config-file", str(config)]) == 1
    report = capsys.readouterr().out
    assert "2 finding(s): 1 undecodable, 1 unreadable_record" in report and "1.png" in report


def split_on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    outcomes = []
    for seed in (0, rank):
        part, _ = random_split(load_dicts(folder / "photos"), [8, 4], torch.Generator().manual_seed(seed))
        with build_train_loader(config_of(folder, part)) as loader:
            try:
                outcomes.append(len(next(loader)[1]["keys"]))
            except DataError as error:
                outcomes.append(str(error))
        if isinstance(outcomes[-1], str):
            dist.broadcast_object_list([None])  # the second block, which rank 0 still sends
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))


@pytest.mark.slow
def test_ranks_that_split_differently_are_stopped(tmp_path, photos):
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=split_on_rank, args=(rank, tmp_path)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(280)
        process.kill()
    alike, unlike = json.loads((tmp_path / "1.json").read_text())
    assert alike == 3 and "rank 1 has other records than rank 0" in unlike
