"""A contact sheet of held-out images, with the captions that a run generated for them."""

import json
import math
import textwrap
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from uniloader.config import CfgNode
from uniloader.engine.startup import output_dir, predictions_dir
from uniloader.loader import build_test_loader

_COLUMNS, _ROWS = 6, 3
_SIDE, _MARGIN, _TEXT_HEIGHT = 160, 16, 54
_CHARACTERS_PER_LINE, _LINES = 22, 3


def draw_caption_sheet(cfg: CfgNode, results: Mapping[str, Mapping[str, Any]]) -> Path | None:
    """Write `OUTPUT_DIR/captions.png` from the first test set in `results` that has captions, if any."""
    for task, splits in results.items():
        for split in splits:
            file = predictions_dir(cfg, task, split) / "captions.json"
            if file.exists():
                written = json.loads(file.read_text(encoding="utf-8"))
                captions = {str(entry["image_id"]): entry["caption"] for entry in written}
                tiles = list(islice(_captioned(cfg, task, split, captions), _COLUMNS * _ROWS))
                path = output_dir(cfg) / "captions.png"
                _arrange(tiles).save(path)
                return path
    return None


def _captioned(
    cfg: CfgNode, task: str, split: str, captions: dict[str, str]
) -> Iterator[tuple[Image.Image, str]]:
    shown = cfg.clone()
    shown.defrost()
    shown.DATALOADER.NUM_WORKERS = 0
    shown.TASKS[task].TEST_TRANSFORMS = [{"NAME": "Resize", "SIZE": _SIDE, "INTERPOLATION": "bicubic"}]
    for batch in build_test_loader(shown, task, split, rank=0, world_size=1):
        for key, pixels in zip(batch["keys"], batch["images"], strict=True):
            if str(key) in captions:
                frame = pixels[0] if pixels.ndim == 4 else pixels
                yield Image.fromarray(frame.permute(1, 2, 0).numpy().copy()), captions.pop(str(key))


def _arrange(tiles: list[tuple[Image.Image, str]]) -> Image.Image:
    across, down = _SIDE + _MARGIN, _SIDE + _TEXT_HEIGHT + _MARGIN // 2
    size = (_MARGIN + across * min(len(tiles), _COLUMNS), _MARGIN + down * math.ceil(len(tiles) / _COLUMNS))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (image, caption) in enumerate(tiles):
        left, top = _MARGIN + across * (number % _COLUMNS), _MARGIN + down * (number // _COLUMNS)
        sheet.paste(image, (left, top))
        lines = textwrap.wrap(caption, _CHARACTERS_PER_LINE, max_lines=_LINES, placeholder=" ...")
        pen.multiline_text((left, top + _SIDE + 4), "\n".join(lines), "black", font, spacing=3)
    return sheet
