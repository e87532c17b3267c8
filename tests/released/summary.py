"""Batches as JSON data, and their comparison: exact, but for pixels and for the rounding of floats.

Pixels are compared coarsely, so that other builds of libjpeg and FFmpeg pass. With the libraries and the kind
of machine that recorded them, UNILOADER_EXACT_PIXELS=1 compares every bit.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

EXPECTED = Path(__file__).with_name("expected")
BLOCK_TOLERANCE = 0.015  # of the range of the tensor's values
DETAIL_TOLERANCE = 0.05


def summarise(value, root):
    """`root` is the data's folder, which is taken out of texts."""
    if isinstance(value, torch.Tensor) and value.ndim >= 4:
        return _pixels(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return {f"{value.dtype}{list(value.shape)}": summarise(value.flatten().tolist(), root)}
    if isinstance(value, Mapping):
        return {str(key): summarise(item, root) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [summarise(item, root) for item in value]
    if isinstance(value, str):
        return value.replace(str(root), "<data>")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return round(value, 5) if math.isfinite(value) else str(value)
    return value


def differences(actual, expected, tolerance=1e-4, place=""):
    """A line for each place where two summaries disagree."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if actual.keys() != expected.keys():
            return [f"{place}: has {sorted(actual)}, released {sorted(expected)}"]
        if "pixels" in expected:
            return [f"{place}: {line}" for line in _pixel_differences(actual, expected)]
        pairs = [(key, actual[key], expected[key]) for key in expected]
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        pairs = zip(range(len(expected)), actual, expected, strict=True)
    elif float in (kinds := {type(actual), type(expected)}) and kinds <= {int, float}:
        is_close = math.isclose(actual, expected, rel_tol=tolerance / 10, abs_tol=tolerance)
        return [] if is_close else [f"{place}: {actual}, released {expected}"]
    else:
        is_same = type(actual) is type(expected) and actual == expected
        return [] if is_same else [f"{place}: {actual!r:.200}, released {expected!r:.200}"]
    return [line for key, *pair in pairs for line in differences(*pair, tolerance, f"{place}/{key}")]


def assert_same(actual, expected, tolerance=1e-4):
    found = differences(actual, expected, tolerance)
    assert not found, "\n".join([f"{len(found)} differences from the release:", *found[:12]])


def read_expected(name):
    return json.loads((EXPECTED / f"{name}.json").read_text())


def write_expected(name, entries):
    """A line for each batch, so that a diff shows which have changed."""

    def lines(value, depth):
        if depth and value and isinstance(value, dict):
            items = (f"{json.dumps(key)}:{lines(item, depth - 1)}" for key, item in value.items())
            return "{\n" + ",\n".join(items) + "\n}"
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"
        return json.dumps(value, separators=(",", ":"))

    (EXPECTED / f"{name}.json").write_text(lines(entries, 2) + "\n")


def _pixels(tensor):
    """The means of each plane's blocks in hex, on a scale from the lowest value to the highest."""
    planes = tensor.double().flatten(end_dim=-3)
    low, high = planes.min().item(), planes.max().item()
    blocks = torch.nn.functional.adaptive_avg_pool2d(planes, 3 if tensor.ndim == 4 else 2)
    return {
        "pixels": f"{tensor.dtype}{list(tensor.shape)}",
        "range": [round(low, 4), round(high, 4)],
        "blocks": (255 * (blocks - low) / (high - low or 1)).round().byte().numpy().tobytes().hex(),
        "detail": round(planes.diff(n=2, dim=-1).square().mean().sqrt().item(), 4),
        "crc": zlib.crc32(tensor.contiguous().numpy().tobytes()),
    }


def _blocks(pixels):
    low, high = pixels["range"]
    return low + np.frombuffer(bytes.fromhex(pixels["blocks"]), np.uint8) / 255 * (high - low)


def _pixel_differences(actual, expected):
    if actual["pixels"] != expected["pixels"]:
        yield f"{actual['pixels']}, released {expected['pixels']}"
        return
    errors = abs(_blocks(actual) - _blocks(expected)) / np.ptp(expected["range"])
    if errors.max() > BLOCK_TOLERANCE:
        yield f"block {errors.argmax()} of {len(errors)} is off by {errors.max():.1%} of the range"
    if not math.isclose(actual["detail"], expected["detail"], rel_tol=DETAIL_TOLERANCE):
        yield f"the detail is {actual['detail']}, released {expected['detail']}"
    if os.environ.get("UNILOADER_EXACT_PIXELS") == "1" and actual["crc"] != expected["crc"]:
        yield "the bits differ"
