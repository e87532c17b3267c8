"""One server on the loopback interface that serves a folder as the web, S3, Google's store and the Hub do."""

import hashlib
import http.server
import json
import os
import time
from urllib.parse import parse_qs, unquote, urlsplit

ROOTS = {"s3": "s3://bucket", "gs": "gs://bucket", "hf": "hf://datasets/owner/name"}
_PREFIXES = ("/bucket/", "/web/", "/download/storage/v1/b/bucket/o/", "/cdn/")
_HUB_API, _HUB_FILES = "/api/datasets/owner/name", "/datasets/owner/name/resolve/main/"
_GOOGLE_API = "/storage/v1/b/bucket/o"


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Stores(http.server.ThreadingHTTPServer):
    """It also answers requests that are meant for a proxy, and forwards none."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.url = folder, [], f"http://127.0.0.1:{self.server_port}"
        self.bytes_sent, self.page_size, self._tags = [], 1000, {}
        self.fail = lambda path: None
        """Gives a status, `drop` or `stall` in place of the answer."""

    def root(self, kind):
        return ROOTS.get(kind, f"{self.url}/web")

    def tag(self, name):
        """Hashed once for each version, so that a benchmark can serve large files."""
        status = (self.folder / name).stat()
        if status.st_size < 4096 or (version := (name, status.st_ctime_ns)) not in self._tags:
            self._tags[version := (name, status.st_ctime_ns)] = blob_id((self.folder / name).read_bytes())
        return self._tags[version]

    def s3_listing(self, query):
        prefix, after = (query.get(name, [""])[0] for name in ("prefix", "continuation-token"))
        names = sorted(n for n in os.listdir(self.folder) if n.startswith(prefix) and n > after)
        page = names[: min(self.page_size, int(query.get("max-keys", [1000])[0]))]
        entries = "".join(
            f'<Contents><Key>{n}</Key><ETag>"{self.tag(n)}"</ETag>'
            f"<Size>{(self.folder / n).stat().st_size}</Size></Contents>"
            for n in page
        )
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page[-1]}</NextContinuationToken>"
            if page != names
            else ""
        )
        return (
            f"<ListBucketResult><KeyCount>{len(page)}</KeyCount>{entries}{more}</ListBucketResult>".encode()
        )

    def profiles(self):
        return {
            "s3": {"ENDPOINT_URL": self.url, "KEY": "dummy", "SECRET": "dummy"},
            "gs": {"ENDPOINT_URL": self.url, "TOKEN": "anon", "PROJECT": "none"},
            "hf": {"ENDPOINT": self.url, "TOKEN": False},
        }

    def handle_error(self, request, client_address):
        """A client that has timed out has hung up."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        url = urlsplit(self.path)
        path, files = unquote(url.path), ((f.name, f.read_bytes()) for f in self.server.folder.iterdir())
        file = self.server.folder / (name := path.rpartition("/")[2])
        if failure := self.server.fail(path):
            if isinstance(failure, int):
                return self.send_json({"error": {"code": failure, "message": "no"}}, failure)
            return time.sleep(0.5 if failure == "stall" else 0)
        if path == _HUB_API:
            return self.send_json({"id": "owner/name"})
        if path.startswith(f"{_HUB_API}/tree/"):
            return self.send_json([_hub_entry(*file) for file in files])
        if path == _GOOGLE_API:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            return self.send_json({"items": [_google_entry(*f) for f in files if f[0].startswith(prefix)]})
        if path == "/bucket":
            return self.send(200, self.server.s3_listing(parse_qs(url.query)))
        if not file.is_file():
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if path.startswith(_GOOGLE_API):
            return self.send_json(_google_entry(name, file.read_bytes()))
        if path.startswith(_HUB_FILES) and (lfs := _hub_entry(name, file.read_bytes()).get("lfs")):
            return self.send(302, b"", {"Location": f"/cdn/{name}", "X-Linked-ETag": f'"{lfs["oid"]}"'})
        assert path.startswith((*_PREFIXES, _HUB_FILES))
        tag, size = self.server.tag(name), file.stat().st_size
        headers = {"ETag": '"made-up"' if path.startswith("/cdn/") else f'"{tag}"'}
        headers["x-goog-generation"] = str(int(tag[:12], 16))
        if "Range" not in self.headers:
            return self.send(200, file.read_bytes(), headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with file.open("rb") as opened:
            if not (part := os.pread(opened.fileno(), last + 1 - first, first)):
                return self.send(416, b"")
        span = f"bytes {first}-{first + len(part) - 1}/{size}"
        return self.send(206, part, {**headers, "Content-Range": span})

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.requests.append(f"CONNECT {self.path}")
        self.send(407, b"")

    def send_json(self, value, status=200):
        self.send(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent.append(len(body))
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _hub_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob_id(content)}
    if not name.endswith(".tar"):
        return entry
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {**entry, "oid": blob_id(lfs["oid"].encode()), "lfs": lfs}


def _google_entry(name, content):
    generation = str(int(blob_id(content)[:12], 16))
    return {"bucket": "bucket", "name": name, "size": str(len(content)), "generation": generation}
