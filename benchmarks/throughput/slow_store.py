"""Images per second from an S3 server on this machine, with and without a delay before each request.

It needs SeaweedFS's `weed` and the s3 extra. The server and the proxy share the loader's cores, so the rate
from local files is given too.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contenders import uniloader_config
from gauges import argument_parser, spread, take_turn
from image_sets import write_set

from uniloader import build_train_loader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests.io.s3_server import KEY, SECRET, S3Server, find_weed

LOOPBACK, BUCKET = "127.0.0.1", "coco"


async def relay_requests(listener: socket.socket, port: int, delay: float) -> None:
    """Pass each request on after `delay` seconds. The loader only reads, so a request is just its head."""

    async def answers(source: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.closing(client), contextlib.suppress(ConnectionError):
            while chunk := await source.read(1 << 20):
                client.write(chunk)
                await client.drain()

    async def connection(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        source, server = await asyncio.open_connection(LOOPBACK, port, limit=1 << 20)
        answering = asyncio.create_task(answers(source, client))
        with contextlib.closing(server), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await requests.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(delay)
                server.write(head)
        await answering

    await (await asyncio.start_server(connection, sock=listener)).serve_forever()


@contextlib.contextmanager
def proxy(port: int, delay: float) -> Iterator[str]:
    """The endpoint of a proxy, in a process of its own."""
    # asyncio turns off Nagle's algorithm, with its delays of 40 ms, only on sockets that name their protocol.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind((LOOPBACK, 0))
        listener.listen()
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(relay_requests(listener, port, delay))
        )
        process.start()
        try:
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def remote_config(folder: Path, root: Path, workers: int, profile: str, endpoint: str) -> Any:
    document = json.loads((folder / "captions.json").read_text())
    for image in document["images"]:
        image["file_name"] = str(Path(image["file_name"]).relative_to(root))
    (folder / f"{profile}.json").write_text(json.dumps(document))
    data = {"ANNOTATIONS": f"{profile}.json", "IMAGE_ROOT": f"{profile}:s3://{BUCKET}"}
    store = {"ENDPOINT_URL": endpoint, "KEY": KEY, "SECRET": SECRET}
    cfg = uniloader_config(folder, workers)
    cfg.merge_from_other_cfg(
        {"TASKS": {"caption": {"TRAIN": data}}, "STORAGE": {"PATIENCE": 30.0, "PROFILES": {profile: store}}}
    )
    return cfg


def forget_aws_settings() -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )


def main() -> None:
    parser = argument_parser(__doc__, seconds=2.0)
    parser.add_argument("--delay", type=float, default=30.0, help="in milliseconds")
    args = parser.parse_args()
    if not find_weed():
        parser.error("SeaweedFS's `weed` is missing. .ci/run installs it.")
    forget_aws_settings()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        root, storage = args.data / "coco-mini", Path(scratch, "server")
        storage.mkdir()
        server = S3Server(storage)
        server.start()
        stack.callback(server.kill)
        folder = write_set("COCO", args.data, Path(scratch))
        configs = {"local files": uniloader_config(folder, args.workers)}
        for profile, delay in {"prompt": 0, "delayed": args.delay}.items():
            endpoint = stack.enter_context(proxy(server.ports["s3"], delay / 1000))
            configs[f"S3, {profile}"] = remote_config(folder, root, args.workers, profile, endpoint)
        server.upload(root, BUCKET)
        loaders = [stack.enter_context(build_train_loader(cfg)) for cfg in configs.values()]
        rounds = [
            [take_turn(loader, args.workers, args.seconds)["caption"] for loader in loaders]
            for _ in range(args.rounds)
        ]
    for name, rates in zip(configs, zip(*rounds, strict=True), strict=True):
        print(f"{name:<14}{spread(rates)} images/s")
    ratios = [delayed / prompt for _, prompt, delayed in rounds]
    print(f"With {args.delay:g} ms per request / with none: {spread(ratios, '.2f')}; the goal is 0.7 or more")


if __name__ == "__main__":
    main()
