"""Small files in each container format."""

import base64
import io
import itertools
import json
import tarfile
import zipfile

import numpy as np
from PIL import Image

from uniloader.io.images.media import read_media


def jpeg(seed, size=(24, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def b64(seed):
    return base64.b64encode(jpeg(seed)).decode()


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return str(path)


def write_tsv(path, rows, index=True):
    """Cells that are not text are written as JSON."""
    cells = [[c if isinstance(c, str) else json.dumps(c, ensure_ascii=False) for c in row] for row in rows]
    lines = [("\t".join(row) + "\n").encode() for row in cells]
    path.write_bytes(b"".join(lines))
    if index:
        offsets = [0, *itertools.accumulate(map(len, lines))][:-1]
        path.with_suffix(".lineidx").write_text("".join(f"{offset}\n" for offset in offsets))
    return str(path)


def contents(dataset):
    """Each record's key, captions and bytes."""
    records = [dataset[i] for i in range(len(dataset))]
    return [(record.key, list(record.captions), media_bytes(record)) for record in records]


def media_bytes(record):
    media = record.video if record.image is None else record.image
    return [read_media(frame) for frame in media] if isinstance(media, list) else media and read_media(media)


def mutations(data, count, seed=0):
    """Copies of `data`, each cut short, or with a few bytes changed, added or removed."""
    rng = np.random.default_rng(seed)
    busy = np.flatnonzero(np.frombuffer(data, np.uint8))
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.choice(busy))
            noise = bytes(rng.choice(list(b'\0\t\n\r -0179[]{}":\x80\xff'), rng.integers(1, 5)).tolist())
            end = (at + len(noise), at + len(noise), at, at + 9, len(changed))[rng.integers(5)]
            changed[at:end] = noise
        yield bytes(changed)
