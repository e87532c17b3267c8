"""One ranged request to each kind of store, whose answer also tells which version of the file it is from.

fsspec's `cat_file` drops the answer's headers, so that a check would cost a second request.
"""

from collections.abc import Callable, Mapping
from typing import Any

from uniloader.io.storage.stamps import Stamp

Answer = tuple[bytes, bool | None]
"""The bytes, and whether they are of the stamped file. That is None if the answer does not tell."""

_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "LastModified", "Last-Modified")
_TIME_FIELDS = ("last_modified", "mtime", "created")
_PARTIAL_CONTENT = 206


def version_in(info: Mapping[str, Any]) -> str:
    """The best sign of a file's content in fsspec's `info`, or an answer's headers. It may be empty."""
    version = next((str(info[name]) for name in (*_VERSION_FIELDS, *_TIME_FIELDS) if info.get(name)), "")
    # The Hub lists a large file with its pointer's id, and serves it with the hash of its content.
    return f"{version} {info['lfs']['sha256']}" if info.get("lfs") else version.removeprefix("W/")


def read_range(protocol: str, client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    """The bytes from `start` to before `end`, of a file that should have the `stamp`."""
    return _READERS.get(protocol, _from_any)(client, path, start, end, stamp)


def _from_any(client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    return client.cat_file(path, start=start, end=end), None


def _from_s3(client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    from fsspec.asyn import sync

    async def get() -> Answer:
        bucket, key, version = client.split_path(path)
        chosen = {"VersionId": version} if version else {}
        answer = await client._call_s3("get_object", Bucket=bucket, Key=key, **_range(start, end), **chosen)
        try:
            data = await answer["Body"].read()
        finally:
            answer["Body"].close()
        return data, _agrees(stamp, version_in(answer), _whole_size(answer.get("ContentRange")))

    return sync(client.loop, get)


def _from_web(client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    from fsspec.asyn import sync

    async def get() -> Answer:
        # Compressed, the file would have other offsets, and often another ETag.
        headers = {**client.kwargs.get("headers", {}), **_range(start, end), "Accept-Encoding": "identity"}
        session = await client.set_session()
        async with session.get(client.encode_url(path), **{**client.kwargs, "headers": headers}) as answer:
            answer.raise_for_status()
            data = await answer.read()
        if answer.status != _PARTIAL_CONTENT:  # simple servers send the whole file
            return data[start:end], _agrees(stamp, version_in(answer.headers), len(data))
        size = _whole_size(answer.headers.get("Content-Range"))
        return data, _agrees(stamp, version_in(answer.headers), size)

    return sync(client.loop, get)


def _from_google(client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    headers, data = client.call("GET", client.url(path), headers=_range(start, end))
    size = _whole_size(headers.get("Content-Range"))
    return data, _agrees(stamp, headers.get("x-goog-generation", ""), size)


def _from_hub(client: Any, path: str, start: int, end: int, stamp: Stamp | None) -> Answer:
    from huggingface_hub import constants, utils

    headers = {**utils.build_hf_headers(token=client.token), **_range(start, end)}
    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
    answer = utils.http_backoff("GET", client.url(path), headers=headers, timeout=seconds, max_retries=0)
    utils.hf_raise_for_status(answer)
    data = answer.content if answer.status_code == _PARTIAL_CONTENT else answer.content[start:end]
    # A large file comes from a server of the Hub's choice, whose own tag means nothing.
    tags = [
        hop.headers.get(name, "") for hop in (*answer.history, answer) for name in ("X-Linked-ETag", "ETag")
    ]
    hashes = stamp.version.split() if stamp else []
    return data, any(tag.removeprefix("W/").strip('"') in hashes for tag in tags) or None


def _range(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def _whole_size(content_range: str | None) -> int | None:
    size = (content_range or "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _agrees(stamp: Stamp | None, version: str, size: int | None) -> bool | None:
    if stamp is None or (stamp.version and not version):
        return None
    return size in (None, stamp.size) and stamp.version.strip('"') in ("", version.strip('"'))


_READERS: dict[str, Callable[..., Answer]] = {
    **dict.fromkeys(("s3", "s3a"), _from_s3),
    **dict.fromkeys(("http", "https"), _from_web),
    **dict.fromkeys(("gs", "gcs"), _from_google),
    "hf": _from_hub,
}
