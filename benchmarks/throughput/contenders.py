"""Each loader as an endless iterator of (64, 3, 224, 224) float batches, made from the same files.

The steps are the same for all: decode, bicubic short side to 224, random crop, random flip, normalise.
Only uniloader also tokenises a caption for each image.
"""

import contextlib
import dataclasses
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

BATCH, SIDE = 64, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Batches = Iterator[torch.Tensor]


def listed(folder: Path) -> list[dict[str, Any]]:
    return json.loads((folder / "captions.json").read_text())["images"]


def endless(items: list[Any]) -> Iterator[Any]:
    while True:
        yield from random.sample(items, len(items))


def torchvision_steps() -> Callable[[Image.Image], torch.Tensor]:
    from torchvision import transforms

    resize = transforms.Resize(SIDE, transforms.InterpolationMode.BICUBIC)
    geometry = [resize, transforms.RandomCrop(SIDE), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


class Images(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.files, self.steps = [image["file_name"] for image in listed(folder)], torchvision_steps()

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self.files[index]) as image:
            return self.steps(image.convert("RGB"))


def pillow(folder: Path, workers: int) -> Batches:
    images = Images(folder)
    sampler = endless(list(range(len(images.files))))
    return iter(
        torch.utils.data.DataLoader(
            images, BATCH, sampler=sampler, num_workers=workers, persistent_workers=True
        )
    )


def webdataset(folder: Path, workers: int) -> Batches:
    import webdataset as wds

    shards = [str(path) for path in sorted(folder.glob("*.tar"))]
    samples = (
        wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(200).decode("pil", only="jpg")
    )
    batches = samples.to_tuple("jpg").map_tuple(torchvision_steps()).batched(BATCH, partial=False)
    loader = wds.WebLoader(batches, batch_size=None, num_workers=workers, persistent_workers=True)
    return (images for (images,) in loader)


def energon(folder: Path, workers: int) -> Batches:
    import megatron.energon as nrg

    # It writes its index beside the shards, so each of these processes gets a folder of links.
    own, shards = Path(tempfile.mkdtemp(dir=folder)), sorted(path.name for path in folder.glob("*.tar"))
    for name in shards:
        (own / name).symlink_to(folder / name)
    with contextlib.redirect_stdout(sys.stderr):
        nrg.BaseWebdatasetFactory.prepare_dataset(own, shards, split_parts_ratio=[("train", 1)], workers=1)
    kind = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    description = {"sample_type": kind, "field_map": {"image": "jpg", "caption": "txt"}}
    (own / ".nv-meta" / "dataset.yaml").write_text(json.dumps(description))
    steps = torchvision_steps()

    class Encoder(nrg.DefaultTaskEncoder):
        decoder = nrg.SampleDecoder(image_decode="pil")  # its default makes floats before the resize

        def encode_sample(self, sample: Any) -> Any:
            return dataclasses.replace(sample, image=steps(sample.image))

    samples = nrg.get_train_dataset(
        own,
        worker_config=nrg.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=BATCH,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    return (batch.image for batch in nrg.get_loader(samples, watchdog_timeout_seconds=None))


def spdl(folder: Path, workers: int) -> Batches:
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def load(image: dict[str, Any]) -> Any:
        short = min(image["width"], image["height"])
        width, height = image["width"] * SIDE // short, image["height"] * SIDE // short
        crop = f"crop={SIDE}:{SIDE}:{random.randint(0, width - SIDE)}:{random.randint(0, height - SIDE)}"
        flip = "hflip," if random.random() < 0.5 else ""
        steps = f"scale={width}:{height}:flags=bicubic,{crop},{flip}format=pix_fmts=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(image["file_name"]), filter_desc=steps)

    def collate(frames: list[Any]) -> torch.Tensor:
        pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return pixels.contiguous().float().sub_(mean).div_(std)

    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    builder = PipelineBuilder().add_source(endless(listed(folder))).pipe(load, concurrency=workers)
    pipeline = builder.aggregate(BATCH).pipe(collate).add_sink(2).build(num_threads=workers + 1)
    with pipeline.auto_stop():
        yield from pipeline


def dali(folder: Path, workers: int) -> Batches:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None)
    def steps() -> Any:
        encoded, _ = fn.readers.file(
            files=[image["file_name"] for image in listed(folder)], random_shuffle=True
        )
        pixels = fn.decoders.image(encoded, device="cpu", use_fast_idct=True)
        return fn.crop_mirror_normalize(
            fn.resize(pixels, resize_shorter=SIDE, interp_type=types.INTERP_CUBIC),
            crop=(SIDE, SIDE),
            crop_pos_x=fn.random.uniform(range=(0, 1)),
            crop_pos_y=fn.random.uniform(range=(0, 1)),
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
        )

    pipeline = steps()
    pipeline.build()
    return (torch.from_dlpack(pipeline.run()[0].as_tensor()) for _ in itertools.count())


def uniloader_config(folder: Path, workers: int, cache: str | None = None, tars: bool = False) -> Any:
    from uniloader import get_cfg

    files = {"NAME": "CocoCaptions", "ANNOTATIONS": "captions.json", "IMAGE_ROOT": "."}
    resize = {"NAME": "ResizeShortestEdge", "SIZE": SIDE, "INTERPOLATION": "bicubic"}
    task = {
        "TYPE": "Caption",
        "TRAIN": {"NAME": "WebDataset", "FILES": "*.tar"} if tars else files,
        "BATCH_SIZE": BATCH,
        "TRANSFORMS": [resize, {"NAME": "RandomCrop", "SIZE": SIDE}, "RandomFlip", "Normalize"],
        "CACHE": cache,
    }
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {"TASKS": {"caption": task}, "TOKENIZER": {"PATH": str(folder.parent / "vocabulary")}}
    )
    cfg.DATA_ROOT, cfg.CACHE_DIR, cfg.OUTPUT_DIR = str(folder), str(folder / "cache"), str(folder / "output")
    cfg.DATALOADER.NUM_WORKERS = workers
    cfg.DATALOADER.SAMPLE_TIMEOUT = 3600.0  # the process is suspended between its rounds
    return cfg


def uniloader(folder: Path, workers: int, **options: Any) -> Batches:
    from uniloader import build_train_loader

    return (batch["images"] for _, batch in build_train_loader(uniloader_config(folder, workers, **options)))


CONTENDERS: dict[str, Callable[[Path, int], Batches]] = {
    "Pillow": pillow,
    "WebDataset": webdataset,
    "Energon": energon,
    "SPDL": spdl,
    "DALI": dali,
    "uniloader": uniloader,
    "uniloader, tar shards": partial(uniloader, tars=True),
    "uniloader, ResizedCache": partial(uniloader, cache="ResizedCache"),
    "uniloader, DecodedCache": partial(uniloader, cache="DecodedCache"),
}
