"""A real S3 server on the loopback interface."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
_INSTALLED = Path(__file__).parents[2] / ".tools/seaweedfs/bin"
_GRPC_OFFSET = 10000


def find_weed():
    return shutil.which("weed", path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        candidates = random.SystemRandom().sample(range(12000, 22000), 100)
        free = [port for port in candidates if _is_free(port) and _is_free(port + _GRPC_OFFSET)]
        self.ports = dict(zip(("master", "volume", "filer", "s3"), free, strict=False))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3']}"
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        options = (
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 "
            "-s3.port.iceberg=0 -s3.config=s3.json -master.volumeSizeLimitMB=64 -volume.max=100 "
            "-volume.preStopSeconds=0 -filer.localSocket=f.sock -s3.localSocket=s.sock"
        )
        ports = [f"-{part}.port={port}" for part, port in self.ports.items()]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with open(self.folder / "log.txt", "ab") as log:
            self.process = subprocess.Popen(
                [find_weed(), "server", *options.split(), *ports],
                cwd=self.folder,
                env={**environment, "AWS_EC2_METADATA_DISABLED": "true"},
                stdout=log,
                stderr=log,
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def upload(self, folder, bucket):
        import s3fs

        deadline = time.monotonic() + 90
        while _is_free(self.ports["s3"]):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"SeaweedFS did not start:\n{(self.folder / 'log.txt').read_text()[-2000:]}"
                )
            time.sleep(0.2)
        client = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=self.endpoint, skip_instance_cache=True
        )
        client.mkdir(bucket)
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                client.pipe_file(f"{bucket}/{file.relative_to(folder)}", file.read_bytes())
