"""The sets of images that the loaders read, each a folder with `captions.json` and tar shards."""

import io
import json
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

SHARDS = 4
Size = tuple[int, int]

# How each set's images are made from an original of (width, height): their size and JPEG quality.
DERIVED: dict[str, tuple[Callable[[Size], Size], int]] = {
    "pre-resized": (lambda size: (size[0] * 224 // min(size), size[1] * 224 // min(size)), 95),
    "500×375": (lambda size: (500, 375), 90),
    "2560×1920": (lambda size: (2560, 1920), 90),
}


def write_set(name: str, data: Path, scratch: Path) -> Path:
    """The set `name`, from the COCO files under `data`."""
    folder = scratch / f"set{len(list(scratch.glob('set*')))}"
    folder.mkdir()
    shutil.copytree(
        data / "bert-vocab", scratch / "vocabulary", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    (scratch / "vocabulary").chmod(0o755)
    files = {path.name: path for path in (data / "coco-mini").glob("*2017/*.jpg")}
    documents = [
        json.loads(path.read_bytes()) for path in sorted(data.glob("coco-mini/annotations/captions_*"))
    ]
    images = [image for document in documents for image in document["images"]]
    annotations = [annotation for document in documents for annotation in document["annotations"]]
    for image in images:
        path = files[image["file_name"]]
        if name in DERIVED:
            resized, quality = DERIVED[name]
            with Image.open(path) as original:
                copy = original.convert("RGB").resize(resized(original.size), Image.Resampling.BICUBIC)
            copy.save(path := folder / path.name, quality=quality)
            image["width"], image["height"] = copy.size
        image["file_name"] = str(path)
    (folder / "captions.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    if name not in DERIVED:
        _write_shards(folder, images, {entry["image_id"]: entry["caption"] for entry in annotations})
    return folder


def _write_shards(folder: Path, images: list[dict], captions: dict[int, str]) -> None:
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as tar:
            for image in images[shard::SHARDS]:
                members = {
                    "jpg": Path(image["file_name"]).read_bytes(),
                    "txt": captions[image["id"]].encode(),
                }
                for extension, content in members.items():
                    member = tarfile.TarInfo(f"{image['id']:012d}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
