"""The demo's folder: its data and its config."""

import json
import os
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from uniloader.demo import formats
from uniloader.demo.scenes import Scene, random_scene
from uniloader.utils import atomic
from uniloader.utils.errors import ConfigError

CONFIG_NAME = "demo.yaml"

_DATA_VERSION = 1
_BATCH_SIZE = 32


def write_demo(
    folder: str | os.PathLike[str], train_size: int = 4000, test_size: int = 200, seed: int = 0
) -> Path:
    """Draw each dataset's training and held-out scenes into `folder`, and return the path of their config.

    Data that was drawn with the same arguments is not drawn again, and a config that exists is kept.
    """
    if min(train_size, test_size) < 1:
        raise ConfigError(f"cannot draw {train_size} and {test_size} scenes. Give 1 or more of each.")
    folder = Path(folder).expanduser().absolute()
    data, config = folder / "data", folder / CONFIG_NAME
    recipe = json.dumps({"version": _DATA_VERSION, "train": train_size, "test": test_size, "seed": seed})
    marker = data / "drawn.json"
    if not marker.exists() or marker.read_text(encoding="utf-8") != recipe:
        marker.unlink(missing_ok=True)
        _write_data(data, {"train": train_size, "test": test_size}, seed)
        atomic.write_text(marker, recipe)
    if not config.exists():
        template = Template(resources.files(__package__).joinpath("template.yaml").read_text("utf-8"))
        text = template.substitute(
            data=json.dumps(str(data), ensure_ascii=False),
            output=json.dumps(str(folder), ensure_ascii=False),
            batch_size=min(_BATCH_SIZE, train_size),
        )
        atomic.write_text(config, text)
    return config


def _write_data(data: Path, sizes: dict[str, int], seed: int) -> None:
    graphs: dict[str, list[Scene]] = {}
    for number, (split, count) in enumerate(sizes.items()):
        rng = np.random.default_rng([seed, number])
        first_id = 1 + number * sizes["train"]
        # Lone objects teach the shapes' names much sooner than pairs do. All held-out scenes are pairs.
        objects = [1 if split == "train" and row % 4 == 3 else 2 for row in range(count)]
        formats.write_coco(data / "coco", split, [random_scene(rng, n) for n in objects], first_id)
        formats.write_corpus(data / "text" / f"{split}.txt", (random_scene(rng) for _ in range(count)))
        graphs[split] = [random_scene(rng, objects=int(rng.integers(3, 5))) for _ in range(count)]
    formats.write_scene_graphs(data / "vg", graphs)
    formats.write_vocabulary(data / "tokenizer")
