"""A demo's folder: data that is drawn once, and a config that the user may edit."""

import json
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from string import Template

from uniloader.demo.scenes import Scene
from uniloader.utils import atomic
from uniloader.utils.errors import ConfigError

Sizes = Mapping[str, int]
"""The number of samples in the splits `train` and `test`."""

_BATCH_SIZE = 32


def draw_once(
    draw: Callable[[Path, Sizes, int], None], data: Path, sizes: Sizes, seed: int, version: int
) -> None:
    """Call `draw(data, sizes, seed)`, unless this `version` of it has filled `data` from the same values."""
    if min(sizes.values()) < 1:
        raise ConfigError(f"cannot draw {sizes['train']} and {sizes['test']} scenes. Give 1 or more of each.")
    recipe, marker = json.dumps({"version": version, **sizes, "seed": seed}), data / "drawn.json"
    if not marker.exists() or marker.read_text(encoding="utf-8") != recipe:
        marker.unlink(missing_ok=True)
        draw(data, sizes, seed)
        atomic.write_text(marker, recipe)


def write_config(config: Path, template: str, data: Path, train_size: int) -> Path:
    """Write this package's file `template`, filled in, to `config` unless that exists. Return `config`."""
    if not config.exists():
        text = Template(resources.files(__package__).joinpath(template).read_text("utf-8")).substitute(
            data=json.dumps(str(data), ensure_ascii=False),
            output=json.dumps(str(config.parent), ensure_ascii=False),
            batch_size=min(_BATCH_SIZE, train_size),
        )
        atomic.write_text(config, text)
    return config


def save_image(scene: Scene, path: Path) -> None:
    """Write the scene as a JPEG file, and make its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scene.render().save(path, quality=92, subsampling=0)
