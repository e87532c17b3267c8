"""A processor's own tokens for a text about images, with none of its work on their pixels."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from uniloader.io.images.pixels import Size, blank
from uniloader.processing.fast.family import Family
from uniloader.processing.huggingface import HuggingFaceProcessor

_MOST_KNOWN = 2048  # sizes
_LIMITS = ("max_length", "padding", "truncation")


class Tokens:
    """Asks the processor, with a stand-in for its image processor.

    Its overhead is still several times the cost of tokenising. So it is asked once for each size, about a
    marker alone, and that answer then takes the marker's place among a text's own tokens.
    """

    def __init__(self, processor: HuggingFaceProcessor, family: Family) -> None:
        self._processor, self._family = processor, family
        self._known: dict[Size, dict[str, Any]] = {}
        tokenizer, marker = processor.own_tokenizer, getattr(processor.processor, "image_token", None)
        self._marker, self._marker_id = str(marker), tokenizer.get_added_vocab().get(str(marker))
        # The processor would apply any limits of its tokenizer to the whole.
        has_limits = any(map(tokenizer.init_kwargs.get, _LIMITS))
        self._may_splice = tokenizer.is_fast and self._marker_id is not None and not has_limits
        self._framed = tokenizer(self._marker)["input_ids"]

    def __call__(self, text: str, sizes: list[Size], options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs for a text and for images that are resized to these `sizes`, but for the pixels.

        Args:
            options: Further arguments of the processor, such as videos.
        """
        if not self._may_splice or options.keys() - {"add_special_tokens"}:
            return self._asked(text, sizes, options)
        ids = self._processor.encoding(text).ids
        if options.get("add_special_tokens", True):
            middle = self._framed.index(self._marker_id)
            ids = [*self._framed[:middle], *ids, *self._framed[middle + 1 :]]
        own = np.array(ids, np.int64)
        if len(places := np.flatnonzero(own == self._marker_id).tolist()) != len(sizes):
            return self._asked(text, sizes, options)  # it says what is wrong
        expansions, inputs = [*map(self._expansion, sizes)], {}
        for name in expansions[0]:
            plain = own if name == "input_ids" else np.full_like(own, name == "attention_mask")
            pieces = [plain[: places[0]]]
            for expansion, place, following in zip(expansions, places, [*places[1:], None], strict=True):
                pieces += [expansion[name], plain[place + 1 : following]]
            inputs[name] = torch.from_numpy(np.concatenate(pieces)[None])
        return inputs

    def _expansion(self, size: Size) -> dict[str, Any]:
        if size not in self._known:
            if len(self._known) >= _MOST_KNOWN:
                del self._known[next(iter(self._known))]
            inputs = self._asked(self._marker, [size], {"add_special_tokens": False})
            self._known[size] = {name: values[0].int().numpy() for name, values in inputs.items()}
        return self._known[size]

    def _asked(self, text: str, sizes: list[Size], options: Mapping[str, Any]) -> dict[str, Any]:
        own, images = copy.copy(self._processor.processor), {}
        result = self._family.beside_pixels(sizes) | self._family.for_text(sizes) if sizes else {}
        if sizes:
            own.image_processor = _StandIn(own.image_processor, result)
            images["images"] = [[blank(*size) for size in sizes]]
        inputs = own(**images, text=[text], **options, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in result}


class _StandIn:
    """Has the settings of the image processor `own`, but gives `result` whatever it is called with."""

    def __init__(self, own: Any, result: Mapping[str, Any]) -> None:
        self._own, self._result = own, result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __call__(self, *images: Any, **options: Any) -> dict[str, Any]:
        return dict(self._result)
