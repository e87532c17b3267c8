"""Small configs and data for the tests that follow video through a loader."""

import base64
import io
import itertools
import json

from PIL import Image

from tests.io.video.painted import painted_frame, write_video
from tests.text.vocabularies import write_bert
from uniloader import build_test_loader, build_train_loader, get_cfg

CAPTIONS = {"NAME": "TableCaptions", "ANNOTATIONS": "clips.csv", "IMAGE_ROOT": "."}


def config(root, data, *overrides, **task):
    task = {"TYPE": "FrameSequence", "BATCH_SIZE": 2, "TRAIN": data, "TEST": {"val": data}, **task}
    settings = {"DATA_ROOT": str(root), "OUTPUT_DIR": str(root / "out"), "TASKS": {"t": task}}
    settings |= {"DATALOADER": {"NUM_WORKERS": 0}, "TOKENIZER": {"PATH": str(bert(root))}}
    (root / "config.yaml").write_text(json.dumps(settings))
    cfg = get_cfg()
    cfg.merge_from_file(str(root / "config.yaml"))
    cfg.merge_from_list(list(overrides))
    return cfg


def bert(root):
    return root / "bert" if (root / "bert").exists() else write_bert(root / "bert")


def captioned(root, counts, others=()):
    """Videos 0.mp4, 1.mp4, ... of these lengths, and a table that names them and the `others`."""
    names = [f"{number}.mp4" for number in range(len(counts))]
    for name, count in zip(names, counts, strict=True):
        write_video(root / name, count)
    (root / "clips.csv").write_text("image,caption\n" + "".join(f"{n},a dog\n" for n in [*names, *others]))
    return CAPTIONS


def frame_cells(numbers):
    cells = []
    for number in numbers:
        Image.fromarray(painted_frame(number)).save(data := io.BytesIO(), "JPEG")
        cells.append(base64.b64encode(data.getvalue()).decode())
    return "\t".join(cells)


def training_batches(cfg, count, **ranks):
    with build_train_loader(cfg, **ranks) as loader:
        return [batch for _, batch in itertools.islice(loader, count)]


def evaluation_batches(cfg):
    return list(build_test_loader(cfg, "t", "val"))
