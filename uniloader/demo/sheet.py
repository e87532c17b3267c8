"""A contact sheet of held-out images, with the captions or answers that a run generated for them."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont, ImageOps

from uniloader.config import CfgNode
from uniloader.engine.startup import output_dir, predictions_dir
from uniloader.io.images.decoding import open_image
from uniloader.loader import build_test_loader
from uniloader.loader.run_setup import RunSetup
from uniloader.structures.record import split_media
from uniloader.tasks.answers import answers_of

_COLUMNS, _ROWS, _ROWS_PER_TEST_SET = 6, 3, 2
_SIDE, _MARGIN, _GAP, _TEXT_HEIGHT = 160, 16, 2, 54
_CHARACTERS_PER_LINE, _LINES = 22, 3
_ANSWERS = "vqa_answers.json"


class _Tile(NamedTuple):
    images: list[Image.Image]
    lines: list[str]


def draw_caption_sheet(cfg: CfgNode, results: Mapping[str, Mapping[str, Any]]) -> Path | None:
    """Write `OUTPUT_DIR/captions.png` from the first test set in `results` that has captions, if any."""
    for task, splits in results.items():
        for split in splits:
            file = predictions_dir(cfg, task, split) / "captions.json"
            if file.exists():
                written = json.loads(file.read_text(encoding="utf-8"))
                captions = {str(entry["image_id"]): entry["caption"] for entry in written}
                path = output_dir(cfg) / "captions.png"
                _arrange(_rows(_captioned(cfg, task, split, captions), _ROWS)).save(path)
                return path
    return None


def draw_answer_sheet(cfg: CfgNode, test_sets: Iterable[tuple[str, str]]) -> Path | None:
    """Write `OUTPUT_DIR/answers.png` from the start of each (task, split) that has answers, if any."""
    answered = [test_set for test_set in test_sets if (predictions_dir(cfg, *test_set) / _ANSWERS).exists()]
    rows = [row for test_set in answered for row in _rows(_answered(cfg, *test_set), _ROWS_PER_TEST_SET)]
    if not rows:
        return None
    path = output_dir(cfg) / "answers.png"
    _arrange(rows).save(path)
    return path


def _captioned(cfg: CfgNode, task: str, split: str, captions: dict[str, str]) -> Iterator[_Tile]:
    shown = cfg.clone()
    shown.defrost()
    shown.DATALOADER.NUM_WORKERS = 0
    shown.TASKS[task].TEST_TRANSFORMS = [{"NAME": "Resize", "SIZE": _SIDE, "INTERPOLATION": "bicubic"}]
    for batch in build_test_loader(shown, task, split, rank=0, world_size=1):
        for key, pixels in zip(batch["keys"], batch["images"], strict=True):
            if str(key) in captions:
                frame = pixels[0] if pixels.ndim == 4 else pixels
                image = Image.fromarray(frame.permute(1, 2, 0).numpy().copy())
                yield _Tile([image], _wrapped(captions.pop(str(key)), _LINES))


def _answered(cfg: CfgNode, task: str, split: str) -> Iterator[_Tile]:
    written = json.loads((predictions_dir(cfg, task, split) / _ANSWERS).read_text(encoding="utf-8"))
    answers = {str(entry["question_id"]): entry["answer"] for entry in written}
    dataset = RunSetup(cfg).task(task, split).dataset
    for record in (dataset[index] for index in range(len(dataset))):
        if record.key in answers:
            pixels = (open_image(part.image).decode()[0] for part in split_media(record))
            images = [ImageOps.contain(Image.fromarray(own), (_SIDE, _SIDE)) for own in pixels]
            answer, references = answers[record.key], answers_of(record)
            verdict = answer if answer in references else f"{answer} (truth: {references[0]})"
            lines = _wrapped(record.question or "", _LINES - 1, len(images))
            yield _Tile(images, lines + _wrapped(verdict, 1, len(images)))


def _wrapped(text: str, lines: int, columns: int = 1) -> list[str]:
    return textwrap.wrap(text, _CHARACTERS_PER_LINE * columns, max_lines=lines, placeholder=" ...")


def _rows(tiles: Iterable[_Tile], count: int) -> list[list[_Tile]]:
    """The first `count` rows that the tiles fill. Each image takes a column."""
    rows: list[list[_Tile]] = []
    for tile in tiles:
        if not rows or _columns([*rows[-1], tile]) > _COLUMNS:
            if len(rows) == count:
                break
            rows.append([])
        rows[-1].append(tile)
    return rows


def _columns(tiles: Iterable[_Tile]) -> int:
    return sum(len(tile.images) for tile in tiles)


def _arrange(rows: list[list[_Tile]]) -> Image.Image:
    across, down = _SIDE + _MARGIN, _SIDE + _TEXT_HEIGHT + _MARGIN // 2
    size = (_MARGIN + across * max(map(_columns, rows), default=0), _MARGIN + down * len(rows))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, tiles in enumerate(rows):
        for place, tile in enumerate(tiles):
            left, top = _MARGIN + across * _columns(tiles[:place]), _MARGIN + down * row
            for number, image in enumerate(tile.images):
                sheet.paste(image, (left + (_SIDE + _GAP) * number, top))
            pen.multiline_text((left, top + _SIDE + 4), "\n".join(tile.lines), "black", font, spacing=3)
    return sheet
