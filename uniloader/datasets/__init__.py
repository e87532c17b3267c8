"""The formats on disk, in a folder for each family."""

from uniloader.datasets.captions.coco import CocoCaptions
from uniloader.datasets.captions.flickr import FlickrCaptions
from uniloader.datasets.captions.image_folder import ImageFolder
from uniloader.datasets.captions.json_lines import JsonLinesCaptions
from uniloader.datasets.captions.karpathy import KarpathyCaptions
from uniloader.datasets.captions.sbu import SbuCaptions
from uniloader.datasets.captions.table import TableCaptions
from uniloader.datasets.captions.text_corpus import TextCorpus
from uniloader.datasets.captions.video_captions import VideoCaptions
from uniloader.datasets.captions.visual_genome import VisualGenomeCaptions
from uniloader.datasets.conversations.conversations import Conversations
from uniloader.datasets.conversations.vqa_questions import VqaQuestions
from uniloader.datasets.regions.coco_instances import CocoInstances
from uniloader.datasets.regions.gqa import GqaSceneGraphs
from uniloader.datasets.regions.refcoco import RefCoco
from uniloader.datasets.regions.vcr import Vcr
from uniloader.datasets.regions.visual_genome_h5 import VisualGenomeH5
from uniloader.datasets.regions.visual_genome_json import VisualGenomeJson
from uniloader.datasets.shards.arrow_chunks import ArrowChunks
from uniloader.datasets.shards.huggingface import HuggingFaceDataset
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.shards.webdataset import WebDataset
from uniloader.datasets.tsv.lavender import TsvDataset
from uniloader.datasets.tsv.video_text import TsvVideoText
from uniloader.datasets.video.frame_folder import FrameFolder
from uniloader.datasets.video.video_folder import VideoFolder
from uniloader.datasets.wrappers.hold_out import HoldOut
from uniloader.datasets.wrappers.subset import Subset

__all__ = [
    "ArrowChunks",
    "CocoCaptions",
    "CocoInstances",
    "Conversations",
    "FlickrCaptions",
    "FrameFolder",
    "GqaSceneGraphs",
    "HoldOut",
    "HuggingFaceDataset",
    "ImageFolder",
    "JsonLinesCaptions",
    "KarpathyCaptions",
    "ParquetDataset",
    "RefCoco",
    "SbuCaptions",
    "Subset",
    "TableCaptions",
    "TextCorpus",
    "TsvDataset",
    "TsvVideoText",
    "Vcr",
    "VideoCaptions",
    "VideoFolder",
    "VisualGenomeCaptions",
    "VisualGenomeH5",
    "VisualGenomeJson",
    "VqaQuestions",
    "WebDataset",
]
