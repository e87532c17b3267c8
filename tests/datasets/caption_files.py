"""Writers of the caption formats. Each takes {file name: caption}, and returns the file's text."""

import csv
import io
import json

from uniloader import get_cfg
from uniloader.datasets.build import build_dataset

PAIRS = {"1.jpg": 'Un café, "très" noir', "sub/2.jpg": "l'été; 5€ “here”", "3.jpg": "NA"}


def build(data_root, spec, stage="train", **config):
    cfg = get_cfg()
    named = {"it": spec, **config.pop("DATASETS", {})}
    cfg.merge_from_other_cfg({"DATA_ROOT": str(data_root), "DATASETS": named, **config})
    return build_dataset(cfg.DATASETS, "it", {"root_cfg": cfg, "stage": stage})


def dump(value, **options):
    return json.dumps(value, ensure_ascii=False, **options) + "\n"


def coco(pairs):
    images = [{"id": i, "file_name": name} for i, name in enumerate(pairs)]
    texts = [{"id": i, "image_id": i, "caption": text} for i, text in enumerate(pairs.values())]
    return dump({"images": images, "annotations": texts}, indent=1)


def karpathy(pairs):
    return dump([{"image": name, "caption": text} for name, text in pairs.items()], indent=1)


def flickr(pairs):
    return "".join(dump({"img_path": name, "sentences": [text]}) for name, text in pairs.items())


def visual_genome(pairs):
    phrases = {i: [text] for i, text in enumerate(pairs.values())}
    return dump({"phrase": phrases, "subset": dict(enumerate(pairs))}, indent=1)


def json_lines(pairs):
    return "".join(dump({"image": name, "caption": text}) for name, text in pairs.items())


def table(pairs, header=("image", "caption"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *pairs.items()])
    return text.getvalue()


WRITERS = {
    "CocoCaptions": coco,
    "KarpathyCaptions": karpathy,
    "FlickrCaptions": flickr,
    "VisualGenomeCaptions": visual_genome,
    "SbuCaptions": lambda pairs: dump(pairs, indent=1),
    "JsonLinesCaptions": json_lines,
    "TableCaptions": table,
}
