"""Writes `stored/`: files that a user would keep, as the imported uniloader makes them."""

import contextlib
import lzma
import os
import shutil
from unittest import mock

import torch
import yaml

from tests.released import drawing
from tests.released.stored_run import BEST, LAST, STORED, STORED_STEPS, on_the_cpu, placeholders
from tests.released.streams import HERE, config_of
from uniloader import DATASETS, Record
from uniloader.cli import main
from uniloader.engine import DefaultTrainer, default_setup


class InterruptedTrainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        model = super().build_model(cfg)
        # Only clips reach these weights, which outnumber all others. As zeros they compress to nothing.
        for weights in model.image_encoder.motion.parameters():
            torch.nn.init.zeros_(weights)
        return model

    def run_step(self):
        if self.iter == STORED_STEPS:
            raise InterruptedError
        super().run_step()


def write_all(data, folder):
    shutil.rmtree(STORED, ignore_errors=True)
    _write_chunks()
    _write_exclusions(data, folder)
    (folder / "run").mkdir()
    _write_run(data, folder / "run")


def _write_chunks():
    records = (
        Record(
            key=f"row {n}",
            image=drawing.encoded(drawing.picture(n % 5)[::4, ::4], "PNG" if n % 5 == 4 else "JPEG"),
            media_id=f"picture {n % 5}" if n != 3 else None,
            captions=drawing.captions(n) if n != 2 else [],
        )
        for n in range(7)
    )
    DATASETS.get("ArrowChunks").write(records, STORED / "chunks", chunk_size=3)


def _write_exclusions(data, folder):
    task = {"TYPE": "Caption", "TRAIN": ["damaged", "scenes"], "TEST": {"val": "held_out"}}
    config_of({"task": {**task, "TRANSFORMS": ["Resize"]}}, data, folder)
    flags = ["--no-model", "--leaks", "--exclusions", str(STORED / "exclusions.json")]
    main(["check", "--config-file", str(folder / "case.yaml"), *flags])


def _write_run(data, run):
    cfg = config_of(yaml.safe_load((HERE / "run.yaml").read_text()), data, run)
    with on_the_cpu(), mock.patch.dict(os.environ, PIN_CRASH="1"):
        default_setup(cfg)
        with contextlib.suppress(InterruptedError):
            InterruptedTrainer(cfg).train()
    assert (run / BEST).read_bytes() == (run / LAST).read_bytes()
    ignored = shutil.ignore_patterns("cache", "case.yaml", "log.txt", "predictions", BEST)
    shutil.copytree(run, STORED / "run", ignore=ignored)
    for file in [file for file in (STORED / "run").rglob("*") if file.is_file()]:
        content = file.read_bytes()
        if file.suffix == ".pth":
            file.unlink()
            file.with_suffix(".pth.xz").write_bytes(lzma.compress(content))
        else:
            for placeholder, path in placeholders(data, run).items():
                content = content.replace(path, placeholder)
            file.write_bytes(content)
