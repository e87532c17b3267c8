"""As much of S3 as reading takes, on the loopback interface, so that no example needs a program installed."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query = self.server.folder / unquote(url.path).strip("/"), dict(parse_qsl(url.query))
        if "list-type" in query:
            return self._answer(200, _listing(path, query.get("prefix", "")).encode())
        if not path.is_file():
            return self._answer(404, b"")
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self._answer(200, path.read_bytes())
        return self._answer(206, path.read_bytes()[int(span[1]) : int(span[2]) + 1 if span[2] else None])

    do_HEAD = do_GET

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _listing(bucket, prefix):
    entries = [
        f"<CommonPrefixes><Prefix>{path.relative_to(bucket)}/</Prefix></CommonPrefixes>"
        if path.is_dir()
        else f"<Contents><Key>{path.relative_to(bucket)}</Key><Size>{path.stat().st_size}</Size></Contents>"
        for path in sorted(bucket.glob(f"{prefix}*"))
    ]
    return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>"


@contextmanager
def serving(folder):
    """The endpoint of a store whose buckets are the sub-folders of `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
