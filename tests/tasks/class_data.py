"""Pictures whose colour is their class, as class folders, tables and tars, and configs over them."""

import io
import tarfile

from PIL import Image

from tests.text.vocabularies import write_bert
from uniloader import get_cfg

COLOURS = {"blue": (0, 0, 250), "green": (0, 250, 0), "red": (250, 0, 0)}


def picture(colour, shade=0):
    return Image.new("RGB", (32, 32), tuple(abs(value - shade) for value in COLOURS[colour]))


def class_folders(root, names, count=2):
    """`names` gives each colour's folder; a list of colours names them after themselves."""
    for colour, name in (names if isinstance(names, dict) else {c: c for c in names}).items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            picture(colour, 9 * number).save(root / name / f"{number}.png")
    return {"NAME": "ImageFolder", "ROOT": str(root), "SPLIT": "."}


def table(file, labels, field="labels"):
    """A CSV file with a row for each (colour, what its column `label` holds)."""
    for colour in COLOURS:
        picture(colour).save(file.with_name(f"{colour}.png"))
    rows = "".join(f'{colour}.png,"{label}"\n' for colour, label in labels)
    file.write_text(f"image,label\n{rows}")
    return {"NAME": "TableCaptions", "ANNOTATIONS": str(file), "FIELDS": {field: "label"}}


def tar(file, labels):
    """A WebDataset shard whose `cls` members hold the labels."""
    with tarfile.open(file, "w") as archive:
        for number, (colour, label) in enumerate(labels):
            picture(colour).save(png := io.BytesIO(), "PNG")
            for extension, data in (("png", png.getvalue()), ("cls", str(label).encode())):
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return {"NAME": "WebDataset", "FILES": str(file), "FIELDS": {"labels": "cls"}}


def config(folder, train=None, test=None, **options):
    """The task `t`, a Classification with these options."""
    task = {"TYPE": {"NAME": "Classification", **options}, "BATCH_SIZE": 2, "TEST_BATCH_SIZE": 16}
    task |= ({"TRAIN": train} if train else {}) | ({"TEST": {"val": test}} if test else {})
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(folder),
            "OUTPUT_DIR": str(folder / "run"),
            "TOKENIZER": {"PATH": write_bert(folder / "bert")},
            "DATALOADER": {"NUM_WORKERS": 0},
            "TASKS": {"t": task},
        }
    )
    return cfg
