"""The data behind the pins. It uses whole numbers and no generator, so it is the same everywhere.

The stored states and runs hold fingerprints of these annotations. Add files, but change none.
"""

import io
import json
import tarfile

import av
import numpy as np
from PIL import Image

COLOURS = ["red", "green", "blue", "golden", "grey"]
THINGS = ["cup", "desk", "lamp", "dog"]
PREDICATES = ["on", "to the left of", "to the right of", "near"]
WORDS = "a the two and is this of to on near left right why what because picture true false gold . ? 0 1 2 3"
SIZES = [(96, 128), (128, 96), (101, 149), (112, 112), (141, 87)]
VIDEO_LENGTHS = [10, 23, 3, 16, 7, 12]
EXIF_ORIENTATION = 0x0112


def boxes(number):
    height, width = SIZES[number % 5]
    corners = [
        ((13 * number + 29 * i) % (width - 34), (7 * number + 41 * i) % (height - 30)) for i in range(4)
    ]
    return [[x, y, x + 22 + 4 * i, y + 30 - 3 * i] for i, (x, y) in enumerate(corners)][: 3 + number % 2]


def picture(number, size=None):
    """Slopes that show any crop or flip, the boxes, and a fine texture that shows any blur."""
    height, width = size or SIZES[number % 5]
    y, x = np.mgrid[:height, :width]
    slopes = [20 + 190 * x // width, 20 + 190 * y // height, 20 + 37 * number % 130 + 60 * x * y // x.size]
    pixels = np.roll(np.stack(slopes, axis=-1), number % 3, axis=-1)
    for i, (left, top, right, bottom) in enumerate(boxes(number)):
        pixels[top:bottom, left:right] = [(53 * number + 71 * i + 90 * channel) % 210 for channel in range(3)]
    return (pixels + 40 * ((x // 6 + y // 6) % 2)[..., None]).astype(np.uint8)


def frames(number, count):
    return [np.roll(picture(number + t, (48, 64)), 5 * t, axis=1) for t in range(count)]


def captions(number):
    colour, thing, other = COLOURS[number % 5], THINGS[number % 4], THINGS[number // 4 % 4]
    texts = [
        f"a {colour} {thing} {PREDICATES[number % 4]} the {other}",
        f"Two {colour} {other}s and a {thing}.",
        f"this is a picture of {thing}s near the golden {other}",
    ]
    return texts[: 1 + number % 3]


def encoded(pixels, kind="JPEG", mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, kind, quality=95, **options)
    return file.getvalue()


def draw_all(root):
    for draw in (_vocabularies, _pictures, _graphs, _videos, _shards):
        draw(root)
    return root


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _write_captions(path, names):
    lines = (json.dumps({"image": name, "caption": captions(n)[-1]}) for n, name in enumerate(names))
    _write(path, "\n".join(lines))


def _vocabularies(root):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    whole = [*WORDS.split(), *THINGS, *(colour for colour in COLOURS if colour != "golden")]
    _write(root / "bert/vocab.txt", "\n".join([*special, *whole, "##en", "##s"]))
    _write(root / "clip/merges.txt", "#version: 0.2\nt h\nth e</w>\nr e\nre d</w>\nc u\ncu p</w>\na n\n")
    _write(root / "corpus.txt", "\n".join(text for n in range(9) for text in captions(n)))


def _pictures(root):
    for n in range(12):
        _write(root / f"pictures/{n}.jpg", encoded(picture(n)))
        _write(root / f"lossless/{n}.png", encoded(picture(n), "PNG"))
    sizes = [{"height": height, "width": width} for height, width in SIZES]
    texts = [{"image_id": n, "caption": text} for n in range(12) for text in captions(n)]
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", **sizes[n % 5]} for n in range(12)],
        "annotations": [{"id": i, **text} for i, text in enumerate(texts)],
    }
    _write(root / "coco.json", json.dumps(coco))

    turned = Image.Exif()
    turned[EXIF_ORIENTATION] = 6
    _write(root / "odd/turned.jpg", encoded(picture(0), exif=turned))
    _write(root / "odd/grey.jpg", encoded(picture(1), mode="L"))
    _write(root / "odd/alpha.png", encoded(picture(2), "PNG", "RGBA"))
    _write(root / "odd/small.png", encoded(picture(3, (15, 21)), "PNG"))

    _write(root / "broken.jpg", "no picture")
    names = [
        {2: "absent.jpg", 7: "broken.jpg", 8: "absent.png"}.get(n, f"lossless/{n}.png") for n in range(12)
    ]
    _write_captions(root / "damaged.jsonl", names)
    _write_captions(root / "held_out.jsonl", [f"lossless/{n}.png" for n in (1, 4, 9)])


def _graphs(root):
    def graph(n, things):
        objects = {
            f"{n}-{i}": {
                "name": things[(n + i) % len(things)],
                "attributes": COLOURS[i : i + n % 3],
                "relations": [{"name": PREDICATES[(n + i + k) % 4], "object": f"{n}-0"} for k in range(i)],
                "x": left,
                "y": top,
                "w": right - left,
                "h": bottom - top,
            }
            for i, (left, top, right, bottom) in enumerate(boxes(n))
        }
        return {"height": SIZES[n % 5][0], "width": SIZES[n % 5][1], "objects": objects}

    _write(root / "graphs.json", json.dumps({n: graph(n, THINGS) for n in range(8)}))
    _write(
        root / "other_graphs.json", json.dumps({n: graph(n, ["lamp", "apple", "dog"]) for n in (8, 9, 10)})
    )


def _videos(root):
    (root / "videos").mkdir()
    for n, count in enumerate(VIDEO_LENGTHS):
        with av.open(str(root / f"videos/{n}.mp4"), "w") as file:
            options = {"qp": "4", "g": "6", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "threads": "1"}
            stream = file.add_stream("libx264", rate=10, width=64, height=48, options=options)
            for pixels in frames(n, count):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            file.mux(stream.encode())
    for n, count in enumerate([5, 4]):
        for t, pixels in enumerate(frames(n, count)):
            _write(root / f"frames/scene{n}/{t + 8}.png", encoded(pixels, "PNG"))
    _write_captions(root / "videos.jsonl", [f"videos/{n}.mp4" for n in range(len(VIDEO_LENGTHS))])


def _shards(root):
    for shard in range(4):
        with tarfile.open(root / f"shard{shard}.tar", "w") as tar:
            for n in range(10 * shard, 10 * shard + 4 + shard):
                members = {f"{n}.jpg": encoded(picture(n)), f"{n}.txt": captions(n)[0].encode()}
                for name, content in members.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
