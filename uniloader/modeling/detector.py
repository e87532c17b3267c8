"""Faster R-CNN, from torchvision's parts, on the shared feature map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uniloader.modeling.image_encoder import ImageFeatures
from uniloader.structures.host_copies import on_host, where

REGION_SIZE = 4

# torchvision's anchors need a whole number of pixels per cell, so proposals are made in a frame that has one.
_CELL = 16
_ANCHOR_CELLS = (1, 2, 4, 8, 16, 32)
_ANCHOR_RATIOS = (0.5, 1.0, 2.0)
_MATCHING_IOU = 0.5


class Detector(nn.Module):
    """Finds up to `max_objects` objects per image. It never sees a batch's padding."""

    def __init__(self, image_dim: int, dim: int, num_classes: int, max_objects: int) -> None:
        from torchvision.models.detection import faster_rcnn, roi_heads, rpn

        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(image_dim, dim), nn.LayerNorm(dim))
        anchors = rpn.AnchorGenerator((tuple(_CELL * cells for cells in _ANCHOR_CELLS),), (_ANCHOR_RATIOS,))
        anchors.cell_anchors = [own + _CELL / 2 for own in anchors.cell_anchors]  # from corners to centres
        self.proposer = rpn.RegionProposalNetwork(
            anchors,
            rpn.RPNHead(dim, len(_ANCHOR_CELLS) * len(_ANCHOR_RATIOS)),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 6000, "testing": 6000},
            post_nms_top_n={"training": 1000, "testing": 300},
            nms_thresh=0.7,
            score_thresh=0.05,
        )
        self.refiner = roi_heads.RoIHeads(
            _pool,
            faster_rcnn.TwoMLPHead(dim * REGION_SIZE**2, 2 * dim),
            faster_rcnn.FastRCNNPredictor(2 * dim, num_classes),
            fg_iou_thresh=_MATCHING_IOU,
            bg_iou_thresh=_MATCHING_IOU,
            batch_size_per_image=256,
            positive_fraction=0.25,
            bbox_reg_weights=(4.0, 4.0, 2.0, 2.0),  # lower than usual, or the boxes drown out the classes
            score_thresh=0.01,
            nms_thresh=0.5,
            detections_per_img=max_objects,
        )

    def forward(
        self, images: ImageFeatures, sizes: Tensor, targets: Sequence[Any] | None = None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
        """Return each image's `boxes`, `labels` and `scores`, and no losses.

        In training mode: the `targets`' objects twice over, each in the box of some proposal that matches
        it, so that later stages meet boxes as rough and as repetitive as detections. Losses count images.
        """
        images = images._replace(maps=self.narrow(images.maps.movedim(1, 3)).movedim(3, 1))
        usable = None if targets is None else [_with_area(target) for target in targets]
        proposals, sums = self._propose(images, sizes, usable)
        detections, means = self.refiner(images, proposals, on_host(sizes).tolist(), usable)
        if targets is None:
            return detections, {}
        sums |= {name: mean * len(targets) for name, mean in means.items()}
        objects = [
            {
                "boxes": _matching_boxes(target["boxes"].repeat(2, 1), own),
                "labels": target["labels"].repeat(2),
            }
            for target, own in zip(targets, proposals, strict=True)
        ]
        return objects, {name: (total, len(targets)) for name, total in sums.items()}

    def _propose(
        self, images: ImageFeatures, sizes: Tensor, targets: Sequence[Any] | None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        from torchvision.models.detection.image_list import ImageList

        proposals: dict[int, Tensor] = {}
        sums: dict[str, Tensor] = {}
        zooms = _CELL * images.scales.float()
        framed_sizes, box_zooms = (sizes * zooms).tolist(), zooms.flip(1).repeat(1, 2)
        for grid in (grids := on_host(images.grids)).unique(dim=0):
            (chosen,) = where((grids == grid).all(1), images.maps.device)
            rows, (height, width) = on_host(chosen).tolist(), grid.tolist()
            frame = torch.empty(len(rows), 0, height * _CELL, width * _CELL)  # only its shape is read
            boxes, means = self.proposer(
                ImageList(frame, [framed_sizes[row] for row in rows]),
                {"map": images.maps[chosen, :, :height, :width].float()},
                targets and [{"boxes": targets[row]["boxes"] * box_zooms[row]} for row in rows],
            )
            proposals |= {row: own / box_zooms[row] for row, own in zip(rows, boxes, strict=True)}
            sums = {name: sums.get(name, 0) + mean * len(rows) for name, mean in means.items()}
        # The whole image is always proposed, so that no loss is a mean over nothing.
        wholes = nn.functional.pad(sizes.flip(1), (2, 0)).float()
        return [torch.cat([proposals[row], whole[None]]) for row, whole in enumerate(wholes)], sums


def _pool(images: ImageFeatures, proposals: list[Tensor], sizes: Any) -> Tensor:
    return images.regions(proposals, REGION_SIZE)


def _with_area(target: Any) -> dict[str, Tensor]:
    """The target without boxes that clipping has flattened, which would give an infinite loss."""
    kept = (target["boxes"][:, 2:] - target["boxes"][:, :2] >= 1).all(1).nonzero()[:, 0]
    return {"boxes": target["boxes"][kept], "labels": target["labels"][kept]}


def _matching_boxes(boxes: Tensor, proposals: Tensor) -> Tensor:
    """For each box, a random one of itself and the proposals that match it."""
    from torchvision.ops import box_iou

    if not len(boxes):
        return boxes
    itself = torch.eye(len(boxes), dtype=torch.bool, device=boxes.device)
    matches = torch.cat([itself, box_iou(boxes, proposals) >= _MATCHING_IOU], 1)
    return torch.cat([boxes, proposals])[matches.float().multinomial(1)[:, 0]]
