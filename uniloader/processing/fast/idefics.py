"""SmolVLM and Idefics3: an image is cut into square tiles, and the whole of it follows as one more."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uniloader.io.images.pixels import Pixels, Size
from uniloader.processing.fast.family import Family, sides_of, unknown
from uniloader.processing.fast.unfinished import Tiles, empty
from uniloader.structures.arrays import Buffers

_LONGEST_SIDE = 4096  # past which the processor resizes in yet another way


class PaddedTiles(Tiles):
    """The layout (samples, tiles, 3, H, W), with zeros after a sample's own tiles, and a mask for that."""

    def finish(self, name: str, rows: Tensor, counts: Sequence[int], buffers: Buffers) -> dict[str, Tensor]:
        values = empty((len(counts), max(counts), *self.row_shape), rows.device, buffers)
        # Written out, as an expanded view could be neither pinned nor written to.
        mask = empty((*values.shape[:2], *self.row_shape[1:]), rows.device, buffers, "int64")
        for number, own in enumerate(rows.split([*counts])):
            if len(own):
                self.normalize(own, values[number, : len(own)])
            values[number, len(own) :].zero_()
            mask[number, : len(own)].fill_(1)
            mask[number, len(own) :].zero_()
        return {name: values, "pixel_attention_mask": mask}


class Idefics(Family):
    """The `Family` of the processors that cut tiles."""

    processors = ("Idefics3Processor", "SmolVLMProcessor")
    image_processors = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
    options = ("do_image_splitting", "max_image_size", "do_pad", "return_row_col_info")

    def __init__(self, own: Any) -> None:
        super().__init__(own)
        self._long_side, self._splits = sides_of(own.size).get("longest_edge", 0), own.do_image_splitting
        if not 0 < self._long_side <= _LONGEST_SIDE or self._long_side % 2:
            raise unknown(own, "size")
        if not own.do_pad:
            raise unknown(own, "do_pad")
        self._side = own.max_image_size["longest_edge"]
        self._tile = self._side, self._side
        self.layout = PaddedTiles(self._tile, self.backend)

    def sizes(self, size: Size) -> list[Size]:
        short = _short_side(size, self._long_side)
        first = _shaped_like(size, max(1, short + short % 2), self._long_side)
        if not self._splits:
            return [first, self._tile]
        long = self._in_whole_tiles(max(first))
        return [first, _shaped_like(first, self._in_whole_tiles(_short_side(first, long)), long)]

    def pictures(self, resized: Pixels, source: Pixels) -> list[Pixels]:
        if resized.shape[:2] == self._tile:
            return [resized]
        return [resized, self.backend.resized(source, self._tile)]

    def for_text(self, sizes: list[Size]) -> dict[str, Any]:
        grids = [(0, 0) if size == self._tile else [side // self._side for side in size] for size in sizes]
        return {"rows": [[rows for rows, _ in grids]], "cols": [[columns for _, columns in grids]]}

    def _in_whole_tiles(self, side: int) -> int:
        return side + -side % self._side


def _short_side(size: Size, long_side: int) -> int:
    """Through the ratio as a float, whose rounding decides where the processor starts a further tile."""
    ratio = size[1] / size[0]
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)


def _shaped_like(size: Size, short_side: int, long_side: int) -> Size:
    return (short_side, long_side) if size[1] >= size[0] else (long_side, short_side)
