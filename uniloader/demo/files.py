"""The demo's folder: its config, and scenes written as COCO captions, a text corpus and VG150 graphs."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uniloader.datasets.regions.visual_genome_files import LONG_SIDE
from uniloader.demo.folder import Sizes, draw_once, save_image, write_config
from uniloader.demo.scenes import COLOURS, OPPOSITES, PREDICATES, SHAPES, Scene, random_scene
from uniloader.utils import atomic

_DATA_VERSION = 1
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_SPLIT_CODES = {"train": 0, "test": 2}
_FIRST_GRAPH_ID = 10_000  # readers skip the ids of Visual Genome's corrupt images, which are all lower


def write_demo(
    folder: str | os.PathLike[str], train_size: int = 4000, test_size: int = 200, seed: int = 0
) -> Path:
    """Draw the demo's datasets, and write a config that trains four tasks on them.

    Data that was drawn with the same arguments is not drawn again, and a config that exists is kept.

    Args:
        folder: Gets `data/` and `demo.yaml`, and is the config's `OUTPUT_DIR`.
        train_size, test_size: The number of training and of held-out scenes in each dataset.
        seed: Decides the scenes.

    Returns:
        The path of the config.
    """
    folder = Path(folder).expanduser().absolute()
    draw_once(_write_data, folder / "data", {"train": train_size, "test": test_size}, seed, _DATA_VERSION)
    return write_config(folder / "demo.yaml", "template.yaml", folder / "data", train_size)


def _write_data(data: Path, sizes: Sizes, seed: int) -> None:
    graphs: dict[str, list[Scene]] = {}
    for number, (split, count) in enumerate(sizes.items()):
        rng = np.random.default_rng([seed, number])
        first_id = 1 + number * sizes["train"]
        # Lone objects teach the shapes' names much sooner than pairs do. All held-out scenes are pairs.
        objects = [1 if split == "train" and row % 4 == 3 else 2 for row in range(count)]
        _write_coco(data / "coco", split, [random_scene(rng, n) for n in objects], first_id)
        pairs = (random_scene(rng).objects for _ in range(count))
        lines = (_corpus_line(first.name, first.relation_to(second), second.name) for first, second in pairs)
        atomic.write_text(data / "text" / f"{split}.txt", "".join(lines))
        graphs[split] = [random_scene(rng, objects=int(rng.integers(3, 5))) for _ in range(count)]
    write_scene_graphs(data / "vg", graphs)
    _write_vocabulary(data / "tokenizer")


def _write_coco(folder: Path, split: str, scenes: Sequence[Scene], first_id: int) -> None:
    """`captions_<split>.json`, and the images in `<split>/`."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, scene in enumerate(scenes, first_id):
        name = f"{image_id:012}.jpg"
        save_image(scene, folder / split / name)
        images.append({"id": image_id, "file_name": name, "height": scene.size, "width": scene.size})
        for caption in scene.captions:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "caption": caption})
    document = {"images": images, "annotations": annotations}
    atomic.write_text(folder / f"captions_{split}.json", json.dumps(document))


def _write_vocabulary(folder: Path) -> None:
    """A BERT `vocab.txt` with every word of the captions and the corpus."""
    phrases = ["a", *COLOURS, *SHAPES, *(_corpus_line("", where, "") for where in PREDICATES)]
    words = sorted({word for phrase in phrases for word in phrase.split()})
    atomic.write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in (*_SPECIAL_TOKENS, *words)))


def write_scene_graphs(folder: Path, splits: Mapping[str, Sequence[Scene]]) -> None:
    """Write the splits `train` and `test` as `VG-SGG.h5`, its dictionaries, image list and `images/`."""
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
        save_image(scene, folder / "images" / f"{image_id}.jpg")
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
    atomic.write_text(folder / "VG-SGG-dicts.json", json.dumps(dictionaries))
    atomic.write_text(folder / "image_data.json", json.dumps(images))


def _corpus_line(first: str, where: str, second: str) -> str:
    """A relation stated from both ends, so that a hidden word follows from the rest."""
    return f"the {first} is {where} the {second} so the {second} is {OPPOSITES[where]} the {first}\n"
