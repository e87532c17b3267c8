"""Running given records through the real loader."""

import io
import itertools

from PIL import ExifTags, Image

from tests.loader.parts import config
from tests.text.vocabularies import write_bert
from uniloader import DATASETS, build_test_loader, build_train_loader

_TO_STORED = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@DATASETS.register()
class Given(list):
    records, metadata = (), None

    def __init__(self):
        super().__init__(self.records)


def stored(upright, orientation):
    return upright if orientation == 1 else upright.transpose(Image.Transpose[_TO_STORED[orientation]])


def encoded(upright, kind="PNG", orientation=1, **options):
    if orientation != 1:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    stored(upright, orientation).save(file, kind, **options)
    return file.getvalue()


def load(folder, records, transforms, kind="Echo", mode="fast", metadata=None, passes=1, batch=1):
    """The batches of the records in order. `mode` is a way to decode in training, or "test"."""
    Given.records, Given.metadata = records, metadata
    task = {"TYPE": kind, "TRAIN": "Given", "TEST": {"val": "Given"}, "SAMPLER": "SequentialSampler"}
    task.update(BATCH_SIZE=batch, TRANSFORMS=list(transforms))
    cfg = config(folder, {"t": task}, DECODE="fast" if mode == "test" else mode, MAX_FAILURE_RATE=0)
    cfg.merge_from_other_cfg({"TOKENIZER": {"PATH": write_bert(folder / "bert")}})
    if mode == "test":
        return list(build_test_loader(cfg, "t", "val"))
    with build_train_loader(cfg) as loader:
        return [one for _, one in itertools.islice(loader, passes * len(records) // batch)]


def image_of(batch):
    return batch["images"][0].permute(1, 2, 0).numpy()
