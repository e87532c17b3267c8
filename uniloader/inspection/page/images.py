"""Images and clips, with their boxes drawn over them as SVG."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from uniloader.datasets.base import spread_indices
from uniloader.inspection.page.markup import Html, colour, svg, tag
from uniloader.io.images.pixels import Pixels, Window
from uniloader.io.video.clip import Clip
from uniloader.io.video.decoding import Decoding
from uniloader.loader.pipeline.plan import open_pixels
from uniloader.loader.pipeline.stage import Media
from uniloader.transforms.normalize import Normalize

_IMAGE_SIDE, _FRAME_SIDE = 448, 192
_LOSSLESS_SIDE = 128
_MAX_FRAMES = 16


class Regions(NamedTuple):
    """What is drawn over an image: labelled boxes, and (subject, object, predicate's name) rows."""

    boxes: Sequence[Sequence[float]] = ()
    labels: Sequence[str] = ()
    relations: Sequence[tuple[int, int, str]] = ()
    referent: int | None = None
    colours: Sequence[int] = ()


def stored_frames(media: Media, decoding: Decoding) -> Pixels:
    """The record's image, or its clip's chosen frames, as (T, H, W, 3) and perhaps smaller."""
    source = open_pixels(media.record, decoding)
    side = _IMAGE_SIDE
    if isinstance(source, Clip):
        chosen = media.notes.get("frames", source.chosen)
        source, side = dataclasses.replace(source, chosen=[chosen[i] for i in _shown(chosen)]), _FRAME_SIDE
    pixels = source.decode(min(1.0, side / max(source.size)))[0]
    return pixels.reshape(-1, *pixels.shape[-3:])


def tensor_frames(value: torch.Tensor, normalize: Normalize | None = None) -> Pixels | None:
    """Return a sample's tensor as (T, H, W, 3) bytes, or None if it has no axis that could be colours."""
    axis = next((a for a in (-3, -1, -4) if value.ndim >= max(3, -a) and value.shape[a] == 3), None)
    if axis is None or not value.numel():
        return None
    frames = value.detach().movedim(axis, -3).float().numpy()
    frames = np.nan_to_num(frames.reshape(-1, *frames.shape[-3:]))
    if normalize is not None and value.is_floating_point():
        frames = normalize.undone(torch.from_numpy(frames)).numpy()
    elif value.is_floating_point() and frames.min() < 0:
        frames = 255 * (frames - frames.min()) / (np.ptp(frames) or 1)
    elif value.is_floating_point() and frames.max() <= 1:
        frames = 255 * frames
    return np.moveaxis(frames, 1, -1).round().clip(0, 255).astype(np.uint8)


def figure(
    caption: str,
    frames: Pixels,
    size: Sequence[int] | None = None,
    regions: Regions | None = None,
    window: Window | None = None,
) -> Html:
    """Return an image, or a strip of frames, with its boxes, its crop window and a caption.

    `regions` and `window` are in the pixels of `size`, which by default is the frames' own.
    """
    height, width = size or frames.shape[1:3]
    overlay = _regions(regions, max(height, width) / 24) if regions else []
    if window is not None:
        left, right = sorted(window[::2])
        overlay.append(_rectangle((left, window[1], right, window[3]), "window"))
    side = _IMAGE_SIDE if len(frames) == 1 else _FRAME_SIDE
    drawings = []
    for row in _shown(frames):
        url = _data_url(frames[row], side)
        image = tag("image", href=url, width=width, height=height, preserveAspectRatio="none")
        drawings.append(svg(caption, width, height, image, overlay))
    caption += f" {width}×{height}"
    caption += f", {len(drawings)} of {len(frames)} frames" if len(drawings) < len(frames) else ""
    kind = "strip" if len(frames) > 1 else None
    return tag("figure", tag("div", drawings, class_="frames"), tag("figcaption", caption), class_=kind)


def _shown(frames: Any) -> list[int]:
    return spread_indices(len(frames), _MAX_FRAMES)


def _regions(regions: Regions, font_size: float) -> list[Html]:
    boxes = np.nan_to_num(np.array(regions.boxes, dtype=float).reshape(-1, 4))
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2).tolist()
    kinds, marks = [f"box {colour(number)}" for number in regions.colours], []
    for subject, target, predicate in regions.relations:
        (x1, y1), (x2, y2) = centres[subject], centres[target]
        arrow = tag("line", x1=x1, y1=y1, x2=x2, y2=y2), tag("circle", cx=x2, cy=y2, r=font_size / 4)
        marks.append(tag("g", tag("title", predicate), arrow, class_=kinds[subject]))
    for number, box in enumerate(boxes.tolist()):
        label = tag("text", regions.labels[number], x=box[0], y=box[1] + font_size, font_size=font_size)
        kind = kinds[number] + (" referent" if number == regions.referent else "")
        marks.append(tag("g", _rectangle(box), label, class_=kind))
    return marks


def _rectangle(box: Sequence[float], kind: str | None = None) -> Html:
    x1, y1, x2, y2 = map(float, box)
    return tag("rect", x=x1, y=y1, width=max(0.0, x2 - x1), height=max(0.0, y2 - y1), class_=kind)


def _data_url(pixels: Pixels, side: int) -> str:
    image, encoded = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    image.save(encoded, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
