"""The training objectives, one per file."""

from uniloader.tasks.caption import Caption
from uniloader.tasks.classification import Classification
from uniloader.tasks.frame_sequence import FrameSequence
from uniloader.tasks.masked_lm import MaskedLM
from uniloader.tasks.matching import Matching
from uniloader.tasks.multiple_choice import MultipleChoice
from uniloader.tasks.processed.chat import Chat
from uniloader.tasks.referring_expression import ReferringExpression
from uniloader.tasks.retrieval import Retrieval
from uniloader.tasks.scene_graph import SceneGraph
from uniloader.tasks.uni_perceiver import UniPerceiverLayout
from uniloader.tasks.vqa import Vqa

__all__ = [
    "Caption",
    "Chat",
    "Classification",
    "FrameSequence",
    "MaskedLM",
    "Matching",
    "MultipleChoice",
    "ReferringExpression",
    "Retrieval",
    "SceneGraph",
    "UniPerceiverLayout",
    "Vqa",
]
