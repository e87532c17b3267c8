"""Files behind fsspec URLs."""

import functools
from typing import Any, BinaryIO

from uniloader.io.storage.clients import is_s3, is_web, request, status_of
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.errors import MissingFileError, bad_file
from uniloader.io.storage.ranged_file import open_ranged

_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
_PAST_THE_END = 416

_hosts_without_ranges: RecentValues[bool] = RecentValues(256)


def open_binary(url: str) -> BinaryIO:
    """A new seekable file, whose reads become ranged requests."""
    return open_ranged(functools.partial(read_bytes, url), stamp(url)[0])


def read_bytes(url: str, offset: int, length: int | None) -> bytes:
    """Read up to `length` bytes from `offset`; with None, the rest of the file."""
    if length is None:
        if not offset:
            return request(url, lambda client, path: client.cat_file(path))
        length = stamp(url)[0] - offset

    def read_range(client: Any, path: str) -> bytes:
        try:
            return client.cat_file(path, start=offset, end=offset + length)
        except Exception as error:
            if status_of(error) == _PAST_THE_END:
                return b""
            raise

    data = request(url, read_range) if length > 0 else b""
    is_whole_file = len(data) > length or (offset and len(data) > 1 and _ignores_ranges(url))
    return data[offset : offset + length] if is_whole_file else data


def _ignores_ranges(url: str) -> bool:
    """Whether the server answers a request for a range with the whole file. `url` has several bytes.

    Simple web servers do, and fsspec does not say so.
    """

    def first_byte(client: Any, path: str) -> bytes:
        return client.cat_file(path, start=0, end=1)

    host = url.split("/")[2]
    return is_web(url) and _hosts_without_ranges.get(host, lambda: len(request(url, first_byte)) > 1)


def stamp(url: str) -> tuple[int, str]:
    """A file's size, and its ETag or time as its version, which is empty if the store tells neither."""
    info = _info(url)
    if info["type"] == "directory":
        return 0, ""
    if info["size"] is None:
        raise bad_file(url, "the server does not tell the file's size. Download the file.")
    return info["size"], "-".join(str(info[field]) for field in _VERSION_FIELDS if field in info)


def exists(url: str) -> bool:
    """Whether the store has a file or a folder at `url`."""
    try:
        _info(url)
    except MissingFileError:
        return False
    return True


def is_folder(url: str) -> bool:
    """Whether `url` is a folder. On the web, that is whatever answers with a page or with nothing."""
    if is_web(url):  # the web has no folders to ask about
        return "?" not in url and _web_type(url) in (None, "text/html")
    try:
        return _info(url.rstrip("/"))["type"] == "directory"
    except MissingFileError:
        return False


def list_files(url: str, recursive: bool) -> list[str]:
    """The names of the files in the folder `url`, relative to it."""
    if is_web(url):
        raise bad_file(url, "a web server's folders cannot be listed. Name the files, or use a brace range.")

    def walk(client: Any, folder: str) -> list[str]:
        # fsspec's own walk and glob pass over folders that fail to list, which would lose files in an outage.
        names = []
        for entry in client.ls(folder, detail=True):
            if entry["type"] != "directory":
                names.append(entry["name"])
            elif recursive and entry["name"].rstrip("/") != folder.rstrip("/"):
                names += walk(client, entry["name"])
        return names

    def relative_names(client: Any, folder: str) -> list[str]:
        found = client.find(folder) if recursive and is_s3(url) else walk(client, folder)
        names = (name.removeprefix(folder).lstrip("/") for name in found)
        return [name for name in names if name and not name.endswith("/")]

    return request(url.rstrip("/"), relative_names)


def _info(url: str) -> dict[str, Any]:
    return request(url, lambda client, path: client.info(path))


def _web_type(url: str) -> str | None:
    def ask(client: Any, path: str) -> str | None:
        try:
            return client.info(path).get("mimetype")
        except FileNotFoundError as error:
            if status_of(error) in (403, 404):
                return None
            raise

    return request(url, ask)
