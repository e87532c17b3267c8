"""Scenes, written as COCO captions, as a text corpus and as VG150 scene graphs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uniloader.datasets.regions.visual_genome_tables import LONG_SIDE
from uniloader.demo.scenes import COLOURS, OPPOSITES, PREDICATES, SHAPES, Scene

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_SPLIT_CODES = {"train": 0, "test": 2}
_FIRST_GRAPH_ID = 10_000  # readers skip the ids of Visual Genome's corrupt images, which are all lower


def write_coco(folder: Path, split: str, scenes: Sequence[Scene], first_id: int = 1) -> None:
    """`captions_<split>.json`, and the images in `<split>/`."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, scene in enumerate(scenes, first_id):
        name = f"{image_id:012}.jpg"
        _save_image(scene, folder / split / name)
        images.append({"id": image_id, "file_name": name, "height": scene.size, "width": scene.size})
        for caption in scene.captions:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "caption": caption})
    _write(folder / f"captions_{split}.json", json.dumps({"images": images, "annotations": annotations}))


def write_corpus(path: Path, scenes: Iterable[Scene]) -> None:
    """A line per scene that states a relation from both ends, so that a hidden word follows from the rest."""
    lines = []
    for scene in scenes:
        first, second = scene.objects[:2]
        where = first.relation_to(second)
        lines.append(_corpus_line(first.name, where, second.name))
    _write(path, "".join(lines))


def write_vocabulary(folder: Path) -> None:
    """A BERT `vocab.txt` with every word of the captions and the corpus."""
    phrases = ["a", *COLOURS, *SHAPES, *(_corpus_line("", where, "") for where in PREDICATES)]
    words = sorted({word for phrase in phrases for word in phrase.split()})
    _write(folder / "vocab.txt", "".join(f"{token}\n" for token in (*_SPECIAL_TOKENS, *words)))


def write_scene_graphs(folder: Path, splits: Mapping[str, Sequence[Scene]]) -> None:
    """`VG-SGG.h5`, its dictionaries, `image_data.json` and `images/`, for the splits `train` and `test`."""
    import h5py

    classes, predicates, colours = (
        {name: number for number, name in enumerate(names, 1)} for names in (SHAPES, PREDICATES, COLOURS)
    )
    names = ["split", "boxes_1024", "labels", "attributes", "relationships", "predicates"]
    names += [f"img_to_{end}_{kind}" for end in ("first", "last") for kind in ("box", "rel")]
    arrays: dict[str, list[Any]] = {name: [] for name in names}
    images: list[dict[str, int]] = []
    for split, scene in ((split, scene) for split, scenes in splits.items() for scene in scenes):
        image_id, first_box = _FIRST_GRAPH_ID + len(images), len(arrays["labels"])
        _save_image(scene, folder / "images" / f"{image_id}.jpg")
        images.append({"image_id": image_id, "height": scene.size, "width": scene.size})
        arrays["split"].append(_SPLIT_CODES[split])
        for kind, first, count in (
            ("box", first_box, len(scene.objects)),
            ("rel", len(arrays["predicates"]), len(scene.relations)),
        ):
            arrays[f"img_to_first_{kind}"].append(first if count else -1)
            arrays[f"img_to_last_{kind}"].append(first + count - 1 if count else -1)
        for item in scene.objects:
            corner, opposite = np.reshape(item.box, (2, 2)) * (LONG_SIDE / scene.size)
            arrays["boxes_1024"].append(np.round([*(corner + opposite) / 2, *(opposite - corner)]))
            arrays["labels"].append([classes[item.shape]])
            arrays["attributes"].append([colours[item.colour]])
        for subject, other, where in scene.relations:
            arrays["relationships"].append([first_box + subject, first_box + other])
            arrays["predicates"].append([predicates[where]])
    with h5py.File(folder / "VG-SGG.h5", "w") as file:
        for name, rows in arrays.items():
            file[name] = np.array(rows, np.int32)
    dictionaries: dict[str, Any] = {}
    for kind, ids in {"label": classes, "predicate": predicates, "attribute": colours}.items():
        dictionaries |= {f"{kind}_to_idx": ids, f"idx_to_{kind}": {n: name for name, n in ids.items()}}
    _write(folder / "VG-SGG-dicts.json", json.dumps(dictionaries))
    _write(folder / "image_data.json", json.dumps(images))


def _corpus_line(first: str, where: str, second: str) -> str:
    return f"the {first} is {where} the {second} so the {second} is {OPPOSITES[where]} the {first}\n"


def _save_image(scene: Scene, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scene.render().save(path, quality=92, subsampling=0)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
