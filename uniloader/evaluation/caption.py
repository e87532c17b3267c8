"""Scoring generated captions."""

import logging
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from uniloader.config import EVALUATORS
from uniloader.datasets.captions.coco import read_captions
from uniloader.evaluation.caption_metrics import caption_scores
from uniloader.evaluation.evaluator import DatasetEvaluator, Scored, by_image
from uniloader.io.parsing.json_files import read_json
from uniloader.structures import Batch, Metadata
from uniloader.utils.errors import DataError

logger = logging.getLogger(__name__)


class _Captioned(NamedTuple):
    image_id: str
    media_key: str
    caption: str
    references: list[str]


@EVALUATORS.register(built_in=True)
class CaptionEvaluator(DatasetEvaluator):
    """BLEU-1 to 4, ROUGE-L and CIDEr of one caption per image. Writes `captions.json`, as COCO results.

    The references are the records' own, or those in the dataset's `metadata.reference_file`.
    """

    def __init__(self, output_dir: str | Path | None = None, metadata: Metadata | None = None) -> None:
        super().__init__(output_dir)
        self.reference_file = getattr(metadata, "reference_file", None)

    def per_sample(self, batch: Batch, outputs: Any) -> list[_Captioned]:
        rows = len(batch["keys"])
        captions = self.output(
            {"captions": outputs} if isinstance(outputs, list) else outputs, "captions", rows
        )
        keys, media_keys = batch["keys"], batch.get("media_keys") or batch["keys"]
        references = batch.get("references", [[]] * rows)
        return [
            _Captioned(str(key), str(media_key or key), caption, [text for text in texts if text.strip()])
            for key, media_key, caption, texts in zip(keys, media_keys, captions, references, strict=True)
        ]

    def summarize(self, samples: list[Scored]) -> dict[str, float]:
        images: list[_Captioned] = [
            group[0].result._replace(references=[text for s in group for text in s.result.references])
            for group in by_image(samples)
        ]
        file = self.reference_file
        references = read_captions(read_json(file), file) if file else {}
        images = [image._replace(image_id=_id_in(references, image)) for image in images]
        self.write_json(
            "captions.json", [{"image_id": _coco_id(p.image_id), "caption": p.caption} for p in images]
        )
        if file:
            images = _with_references(images, references, file)
        scorable = [image for image in images if image.references]
        if not scorable:
            return {}
        if unscored := len(images) - len(scorable):
            logger.warning("%d of %d images have no references and are not scored.", unscored, len(images))
        # By position, as datasets that are read as one may use the same id for different images.
        return caption_scores(
            dict(enumerate(p.caption for p in scorable)), dict(enumerate(p.references for p in scorable))
        )


def _id_in(references: Container[str], image: _Captioned) -> str:
    """A record's key may add a shard's name before, and `#n` after, what a reference file calls it."""
    names = (image.image_id, image.media_key, re.sub(r"#\d+$", "", image.image_id))
    return next((name for name in names if name in references), image.image_id)


def _with_references(
    images: list[_Captioned], references: dict[str, list[str]], location: str
) -> list[_Captioned]:
    if missing := [image.image_id for image in images if image.image_id not in references]:
        raise DataError(
            f"{location} has no captions for {len(missing)} of the {len(images)} images, such as the "
            f"image_id {missing[0]!r}. Check that it is the reference file of this split."
        )
    return [image._replace(references=references[image.image_id]) for image in images]


def _coco_id(key: str) -> int | str:
    """COCO's tools want numbers as numbers. A name such as `007` must stay as it is."""
    return int(key) if re.fullmatch(r"0|[1-9][0-9]*", key) else key
