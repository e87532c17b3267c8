"""The reference model's heads, one per file."""

from uniloader.modeling.heads.caption import CaptionHead
from uniloader.modeling.heads.classification import ClassificationHead, ZeroShotHead
from uniloader.modeling.heads.masked_answer import MaskedAnswerHead
from uniloader.modeling.heads.masked_lm import MaskedLMHead
from uniloader.modeling.heads.matching import MatchingHead
from uniloader.modeling.heads.multiple_choice import MultipleChoiceHead
from uniloader.modeling.heads.referring_expression import ReferringExpressionHead
from uniloader.modeling.heads.retrieval import RetrievalHead
from uniloader.modeling.heads.scene_graph import SceneGraphHead
from uniloader.modeling.heads.super_resolution import SuperResolutionHead

__all__ = [
    "CaptionHead",
    "ClassificationHead",
    "MaskedAnswerHead",
    "MaskedLMHead",
    "MatchingHead",
    "MultipleChoiceHead",
    "ReferringExpressionHead",
    "RetrievalHead",
    "SceneGraphHead",
    "SuperResolutionHead",
    "ZeroShotHead",
]
