"""What a file's name says about its content."""

from typing import Any

from uniloader.utils import paths

# Where a sample offers a choice, the earlier extension is preferred.
IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm", "jfif", "mpo")
VIDEOS = ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "3gp", "flv", "ogv", "ts", "wmv")


def is_media(name: str) -> bool:
    extension = _extension(name)
    return extension in IMAGES or extension in VIDEOS


def media_field(location: str | None) -> dict[str, Any]:
    """`location` as a record's `video` if its extension is a video's, and otherwise as its `image`."""
    return {"video" if location and _extension(location) in VIDEOS else "image": location}


def stem(name: str) -> str:
    """The name without its folders and its last extension."""
    return name.replace("\\", "/").rpartition("/")[2].rsplit(".", 1)[0]


def _extension(name: str) -> str:
    path = name.partition("?")[0] if paths.is_url(name) else name
    return path.rpartition(".")[2].lower() if "." in path else ""
