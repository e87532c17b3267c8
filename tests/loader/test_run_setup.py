"""No behaviour depends on who wrote a component, or on what else the process has built."""

import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from tests.loader.parts import Echo, Numbers, config, task
from tests.transforms.records import encoded
from uniloader import DATASETS, SAMPLERS, TASKS, TOKENIZERS, TRANSFORMS, Record, build_train_loader
from uniloader.io.storage.settings import cache_dir
from uniloader.loader.run_setup import RunSetup


@DATASETS.register()
class OnlyInWorkers(Numbers):
    """Clips of six frames, which refuse to be read by the process that built the dataset."""

    def __init__(self, size: int):
        super().__init__(size)
        self.parent = os.getpid()

    def __getitem__(self, index):
        assert os.getpid() != self.parent
        frames = [np.zeros((4, 6, 3), np.uint8)] * 6
        return Record(key=index, video=frames, size=(4, 6))


@pytest.mark.parametrize("wrapped", [False, True])
def test_batch_frames_counts_a_users_videos(tmp_path, wrapped):
    data = {"NAME": "OnlyInWorkers", "SIZE": 24}
    data = {"NAME": "Subset", "DATASET": data, "COUNT": 20} if wrapped else data
    entry = task(batch=2, TRAIN=data, BATCH_FRAMES=8)
    with build_train_loader(config(tmp_path, {"a": entry}, NUM_WORKERS=1)) as loader:
        assert next(loader)[1]["images"].shape == (4, 4, 3, 4, 6)


@DATASETS.register()
class CrashesAtFirst(OnlyInWorkers):
    def __getitem__(self, index):
        return super().__getitem__(index) if index else os._exit(1)


def test_batch_frames_passes_over_a_record_that_crashes(tmp_path):
    entry = task(batch=2, data={"NAME": "CrashesAtFirst"}, BATCH_FRAMES=8)
    with build_train_loader(config(tmp_path, {"a": entry}, NUM_WORKERS=1)) as loader:
        assert len(next(loader)[1]["keys"]) == 4


def test_grouping_by_aspect_reads_no_record_in_the_parent(tmp_path):
    entry = task(data={"NAME": "OnlyInWorkers"}, SAMPLER="AspectGroupSampler")
    with build_train_loader(config(tmp_path, {"a": entry}, NUM_WORKERS=1)) as loader:
        assert loader.steps_for_passes("a", 1) == 4


@TRANSFORMS.register()
class DrawsAFrame:
    def draw(self, image):
        image[..., 0, :] = 7

    def __call__(self, sample, rng):
        self.draw(sample.image)
        return sample


def test_a_transform_after_normalize_may_have_a_method_called_draw(tmp_path):
    with build_train_loader(config(tmp_path, {"a": task(transforms=["Normalize", "DrawsAFrame"])})) as loader:
        assert (next(loader)[1]["images"][..., 0, :] == 7).all()


@TASKS.register()
class PadsItself(Echo):
    def collate(self, items):
        images = torch.zeros((len(items), 3, 16, 16), dtype=torch.uint8)
        images[..., :12, :12] = 255
        return {"images": images}


def test_the_padding_of_a_tasks_own_images_is_zero_after_normalize(tmp_path):
    entry = task(TYPE="PadsItself", transforms=[{"NAME": "Normalize", "MEAN": 0.5, "STD": 0.5}])
    with build_train_loader(config(tmp_path, {"a": entry})) as loader:
        images = next(loader)[1]["images"]
    assert images[0, 0, 0].tolist() == pytest.approx([1] * 12 + [0] * 4)


class _GreyByHeader(BaseHTTPRequestHandler):
    def do_GET(self):
        body = encoded(Image.new("L", (4, 4), int(self.headers["Grey"])))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@DATASETS.register()
class Served(Numbers):
    def __getitem__(self, index):
        return Record(key=index, image=f"lab:{self.prefix}/{index}.png")


@pytest.mark.parametrize("workers", [0, 2])
def test_two_loaders_keep_their_own_profiles_of_one_name(tmp_path, private_cache, workers):
    with ThreadingHTTPServer(("127.0.0.1", 0), _GreyByHeader) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        entry = task(data={"NAME": "Served", "PREFIX": f"http://127.0.0.1:{server.server_port}"})
        loaders = {}
        for grey in (10, 20):
            cfg = config(tmp_path, {"a": entry}, NUM_WORKERS=workers)
            cfg.CACHE_DIR, cfg.STORAGE.PROFILES = str(tmp_path), {"lab": {"HEADERS": {"Grey": str(grey)}}}
            loaders[grey] = build_train_loader(cfg)
        for grey, loader in loaders.items():
            with loader:
                assert all((next(loader)[1]["images"] == grey).all() for _ in range(5))
        server.shutdown()
    assert cache_dir() == private_cache


def test_setups_share_what_they_build_only_inside_one_run(tmp_path):
    cfg = config(tmp_path, {"a": task(), "b": task()})
    run = RunSetup(cfg)
    dataset = run.task("a").dataset
    assert run.task("b").dataset is dataset
    assert RunSetup(cfg).task("a").dataset is not dataset
    with run.active():
        assert RunSetup(cfg.clone()).task("a").dataset is dataset
        assert RunSetup(cfg).task("a", for_model=True).dataset is not dataset
        cfg.SEED = 1
        assert RunSetup(cfg).task("a").dataset is not dataset


@TOKENIZERS.register()
class DrawsItsIds:
    vocab_size, pad_id, mask_id, prefix_ids, suffix_ids, special_ids = (
        10**6,
        0,
        None,
        [],
        [1],
        frozenset({0, 1}),
    )

    def tokenize(self, text):
        return [random.randrange(2, 10**6)], [0]


def test_a_users_tokenizer_is_seeded_for_each_sample_of_a_built_in_task(tmp_path):
    cfg = config(tmp_path, {"a": task(TYPE="Caption", TOKENIZER="DrawsItsIds")})

    def ids(rank, world_size):
        with build_train_loader(cfg, rank, world_size) as loader:
            return next(loader)[1]["input_ids"][:, 0].tolist()

    assert ids(0, 2) + ids(1, 2) == ids(0, 1) and len(set(ids(0, 1))) == 6


def unpicklable(method):
    def wrapper(self, *arguments):
        return method(self, *arguments)

    return wrapper


@SAMPLERS.register()
class Backwards:
    stream_key = None

    def __init__(self, dataset):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def order(self, pass_index, rng):
        assert self.stream_key is not None
        return range(self.size)[::-1]

    @unpicklable
    def fingerprint(self):
        return "mine"


def test_a_users_optional_attributes_reach_a_spawned_worker(tmp_path):
    cfg = config(tmp_path, {"a": task(SAMPLER="Backwards")}, NUM_WORKERS=1, START_METHOD="spawn")
    cfg.IMPORTS.append(__name__)
    with build_train_loader(cfg) as loader:
        assert next(loader)[1]["keys"][0] == "23"
        assert loader.state_dict()["tasks"]["a"]["sampler"] == "Backwards (mine)"
