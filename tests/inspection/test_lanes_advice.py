"""`check` and `bench` advise `LANES` only where ranks read the same row groups."""

import itertools
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inspection.check.project import check, load, write_config
from tests.io.containers import jpeg, write_tar
from uniloader import SAMPLERS, build_train_loader
from uniloader.inspection.bench import measure, report
from uniloader.samplers import ShardShuffleSampler

ADVICE = re.compile(r"about ([\d.]+) times.* (TASKS\.t\.SAMPLER\.LANES) (\d+) would bring that to ([\d.]+),")


@SAMPLERS.register()
class WideShardSampler(ShardShuffleSampler):
    def __init__(self, dataset):
        super().__init__(dataset, window=8)


def project(folder, kind="bytes", group=8, **task):
    names = [f"{row}.jpg" for row in range(256)]
    write_tar(folder / "t.tar", {"a.jpg": jpeg(0), "a.txt": b"a dog"})
    for first in range(0, 256 * (kind == "tar"), group):
        members = [
            (f"{n}.{s}", v) for n in range(first, first + group) for s, v in [("jpg", jpeg(0)), ("txt", b"a")]
        ]
        write_tar(folder / f"shard{first}.tar", members)
    images = ["t.tar@/a.jpg"] * 256 if kind == "paths" else [jpeg(0)] * 256
    columns = {"key": names, "image": images, "text": ["a dog"] * 256}
    pq.write_table(pa.table(columns), folder / "t.parquet", row_group_size=group)
    data = (
        {"NAME": "WebDataset", "FILES": "shard*.tar"}
        if kind == "tar"
        else {"NAME": "ParquetDataset", "FILES": "t.parquet"}
    )
    return write_config(folder, TASKS={"t": {"TYPE": "Caption", "TRAIN": data, "BATCH_SIZE": 8, **task}})


def groups_read(config, rank):
    with build_train_loader(load(config, "DATALOADER.NUM_WORKERS", 0), rank, 8) as loader:
        keys = [key for _, batch in itertools.islice(loader, 32) for key in batch["keys"]]
    return len({int(key.removesuffix(".jpg")) // 8 for key in keys})


def benched(config, ranks, *overrides):
    return ADVICE.search(report(measure(load(config, *overrides), seconds=0, model=False, ranks=ranks)))


@pytest.mark.parametrize(
    "sampler",
    [None, "ShardShuffleSampler", {"LANES": 2}, {"NAME": "MixtureSampler", "WEIGHTS": [1]}],
    ids=str,
)
def test_the_advice_can_be_followed(tmp_path, sampler):
    config = project(tmp_path, SAMPLER=sampler)
    now, key, value, then = benched(config, 8).groups()
    assert (value, float(then)) == ("8", 1.2)
    assert float(now) == pytest.approx(sum(groups_read(config, rank) for rank in range(8)) / 32, rel=0.15)
    assert not benched(config, 8, key, value)


def test_check_gives_it_as_no_finding(tmp_path, capsys):
    config = project(tmp_path)
    result = check(config, "--no-model", "--num-gpus", 2, "--num-machines", 2)
    _, key, value, _ = ADVICE.search(capsys.readouterr().out).groups()
    assert (result.status, value, len(result.plan["advice"])) == (0, "4", 1)
    assert check(config, "--no-model", "--num-gpus", 4, key, value).plan["advice"] == []


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (4, {"SAMPLER": {"LANES": 8}}),
        (8, {"SAMPLER": "NodeSplitSampler"}),
        (8, {"kind": "tar", "SAMPLER": "ShardShuffleSampler"}),
        (8, {"kind": "paths"}),
        (8, {"group": 256}),
        (8, {"group": 1}),
        (2, {"group": 2, "BATCH_SIZE": 32}),
        (8, {"SAMPLER": "WideShardSampler"}),
        (8, {"TYPE": {"NAME": "MaskedLM", "USE_IMAGE": False}}),
    ],
    ids=str,
)
def test_none_where_it_would_not_help(tmp_path, ranks, options):
    assert not benched(project(tmp_path, **options), ranks)
