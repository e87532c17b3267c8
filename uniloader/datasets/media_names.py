"""What the names of files and folders say about their content."""

from typing import Any

from uniloader.datasets.base import media_root
from uniloader.io import storage
from uniloader.utils import paths

# Where a sample offers a choice, the earlier extension is preferred.
IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm", "jfif", "mpo")
VIDEOS = ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "3gp", "flv", "ogv", "ts", "wmv")


def is_video(name: str | None) -> bool:
    """Whether a file's name, path or URL has a video's extension."""
    return _extension(name or "") in VIDEOS


def is_media(name: str) -> bool:
    """Whether a file's name, path or URL has an image's or a video's extension."""
    return _extension(name) in IMAGES or is_video(name)


def media_field(location: str | None) -> dict[str, Any]:
    """`location` as a record's `video` if its extension is a video's, and otherwise as its `image`."""
    return {"video" if is_video(location) else "image": location}


def split_folder(root: str, split: str | None, usual: tuple[str, ...]) -> str:
    """The sub-folder `split` of `root`, or else the first `usual` one that is there, or else `root`."""
    root = media_root(root)
    split = split or next((name for name in usual if storage.is_folder(paths.join(root, name))), ".")
    return root if split == "." else media_root(paths.join(root, split))


def stem(name: str) -> str:
    """The name without its folders and its last extension."""
    return name.replace("\\", "/").rpartition("/")[2].rsplit(".", 1)[0]


def _extension(name: str) -> str:
    path = name.partition("?")[0] if paths.is_url(name) else name
    return path.rpartition(".")[2].lower() if "." in path else ""
