"""Draw images of one to six dots, with their boxes in YOLO's format: python draw.py FOLDER"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, CELLS = 48, 4


def draw(folder: Path, count: int, rng: random.Random) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    (folder / "labels").mkdir(exist_ok=True)
    for number in range(count):
        image, lines = Image.new("RGB", (SIDE, SIDE)), []
        for cell in rng.sample(range(CELLS**2), rng.randint(1, 6)):  # a cell each, so that none overlap
            x, y = ((place + rng.uniform(0.4, 0.6)) / CELLS for place in divmod(cell, CELLS))
            radius = rng.uniform(0.2, 0.4) / CELLS
            corners = [SIDE * edge for edge in (x - radius, y - radius, x + radius, y + radius)]
            ImageDraw.Draw(image).ellipse(corners, rng.choice(["red", "orange", "cyan", "white"]))
            lines.append(f"0 {x:.4f} {y:.4f} {2 * radius:.4f} {2 * radius:.4f}\n")
        image.save(folder / "images" / f"{number}.jpg", quality=90)
        (folder / "labels" / f"{number}.txt").write_text("".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for split, count in {"train": 400, "val": 100}.items():
        draw(Path(sys.argv[1], split), count, random.Random(split))
