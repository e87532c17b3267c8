import functools
import http.server
import itertools
import json
import os
import threading
import tracemalloc

import pytest
import torch
from PIL import Image

from tests.io.video.painted import numbers_in, painted_frame, write_audio, write_video
from tests.loader.video.setups import captioned, config, evaluation_batches, frame_cells, training_batches
from uniloader import ConfigError, DataError, build_train_loader
from uniloader.io.video.clip import VideoFrames
from uniloader.loader.run_setup import RunSetup
from uniloader.modeling.encoders import encode_clips
from uniloader.modeling.image_encoder import ImageFeatures

RANDOM = [{"NAME": "ResizeShortestEdge", "SIZE": 32}, {"NAME": "RandomCrop", "SIZE": 24}, "RandomFlip"]


def sampling(**options):
    return {"NAME": "SampleFrames", **options}


def test_a_caption_task_takes_four_frames_by_default(tmp_path):
    cfg = config(tmp_path, captioned(tmp_path, [32, 10]), TYPE="Caption")
    assert list(map(numbers_in, evaluation_batches(cfg)[0]["images"])) == [[0, 10, 21, 31], [0, 3, 6, 9]]
    clips = [batch["images"][batch["keys"].index("0.mp4")] for batch in training_batches(cfg, 6)]
    starts = {numbers_in(clip)[0] for clip in clips}
    assert len(starts) > 2
    assert {tuple(numbers_in(clip)) for clip in clips} == {tuple(range(start, 32, 8)) for start in starts}


def test_the_same_frames_and_crops_for_any_ranks_and_workers_and_after_a_resume(tmp_path):
    data = captioned(tmp_path, [30, 17, 40, 9, 22, 35])
    cfg = config(tmp_path, data, TYPE="Retrieval", BATCH_SIZE=4, TRANSFORMS=[*RANDOM, "Normalize"])
    with build_train_loader(cfg) as loader:
        expected = [next(loader)[1] for _ in range(2)]
        state = json.loads(json.dumps(loader.state_dict()))
        expected += [next(loader)[1] for _ in range(3)]
    assert not torch.equal(expected[0]["images"], expected[1]["images"])
    cfg.merge_from_list(["DATALOADER.NUM_WORKERS", 2, "CACHE_DIR", str(tmp_path / "cold")])
    ranks = [training_batches(cfg, 5, rank=rank, world_size=2) for rank in range(2)]
    for whole, *shares in zip(expected, *ranks, strict=True):
        assert torch.equal(whole["images"], torch.cat([share["images"] for share in shares]))
    with build_train_loader(cfg) as loader:
        loader.load_state_dict(state)
        assert all(torch.equal(whole["images"], next(loader)[1]["images"]) for whole in expected[2:])


def test_sampling_acts_first_wherever_it_is_listed(tmp_path, monkeypatch):
    reads, read = [], VideoFrames.read
    monkeypatch.setattr(VideoFrames, "read", lambda *request: reads.append(request[1:3]) or read(*request))
    chain = [
        *RANDOM,
        {"NAME": "torchvision.ColorJitter", "BRIGHTNESS": 0.3},
        "Normalize",
        sampling(NUM_FRAMES=3),
    ]
    (batch,) = training_batches(config(tmp_path, captioned(tmp_path, [40, 40]), TRANSFORMS=chain), 1)
    assert batch["images"].shape == (2, 3, 3, 24, 24)
    assert [(len(numbers), size) for numbers, size in reads] == [(3, (32, 53))] * 2


@pytest.mark.parametrize("temporal", [[], [sampling()]])
def test_pictures_join_videos_as_clips_with_one_crop(tmp_path, temporal):
    for name in ("a.png", "b.png"):
        Image.fromarray(painted_frame(5)).save(tmp_path / name)
    data = captioned(tmp_path, [9], ["a.png", "b.png"])
    cfg = config(tmp_path, data, TYPE="Caption", BATCH_SIZE=1, TRANSFORMS=[*RANDOM, *temporal])
    for batch in training_batches(cfg, 3):
        assert batch["images"].shape == (1, 4, 3, 24, 24)
        assert (batch["images"] == batch["images"][:, :1]).all() == batch["keys"][0].endswith("png")


def test_short_clips_are_padded_with_a_mask(tmp_path):
    cfg = config(tmp_path, captioned(tmp_path, [2, 10]), TRANSFORMS=[sampling(SHORT="pad")])
    (batch,) = evaluation_batches(cfg)
    assert batch["frame_mask"].tolist() == [[True, True, False, False], [True] * 4]
    assert numbers_in(batch["images"][0, :2]) == [0, 1]
    assert not batch["images"][0, 2:].any()


def test_several_clips_per_video_are_averaged(tmp_path):
    data, chain = captioned(tmp_path, [2, 10]), [sampling(TEST_CLIPS="all", SHORT="pad")]
    (batch,) = evaluation_batches(config(tmp_path, data, TYPE="Retrieval", TEST_TRANSFORMS=chain))
    assert list(map(numbers_in, batch["images"][1])) == [[0, 3, 6, 9], [1, 4, 6, 9], [2, 4, 7, 9]]
    assert batch["frame_mask"].sum(-1).tolist() == [[2, 0, 0], [4, 4, 4]]

    def encode(clips, sizes):
        return ImageFeatures(
            torch.tensor(list(map(numbers_in, clips))).float()[..., None, None], sizes, sizes
        )

    means = encode_clips(encode, batch).maps.flatten().tolist()
    assert means == pytest.approx([0, 1, 1, 1, 1, 11 / 3, 19 / 3, 9])


def test_tsv_rows_of_few_frames_and_rows_that_name_a_video(tmp_path):
    write_video(tmp_path / "a.mp4", 50)
    (tmp_path / "img.tsv").write_text(f"a.mp4\ta.mp4\nb\t{{}}\t{frame_cells([7, 8])}\n")
    entries = {"a.mp4": {"caption": "a dog", "start": 0.4, "end": 0.8}, "b": {"caption": "a cat"}}
    (tmp_path / "text.tsv").write_text("".join(f"{key}\t{json.dumps([e])}\n" for key, e in entries.items()))
    (tmp_path / "d.yaml").write_text("img: img.tsv\ncaption: text.tsv\n")
    (batch,) = evaluation_batches(config(tmp_path, {"NAME": "TsvDataset", "YAML": "d.yaml"}, TYPE="Caption"))
    assert list(map(numbers_in, batch["images"])) == [[10, 13, 16, 19], [7, 7, 8, 8]]


def test_broken_videos_cost_only_themselves(tmp_path):
    broken = ["empty.mp4", "cut.mp4", "audio.mp4", "absent.mp4"]
    cfg = config(
        tmp_path, captioned(tmp_path, [9] * 4, broken), "DATALOADER.MAX_FAILURE_RATE", 1.0, TYPE="Caption"
    )
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "0.mp4").read_bytes()[:900])
    write_audio(tmp_path / "audio.mp4")
    batches = training_batches(cfg, 4)
    assert {key for batch in batches for key in batch["keys"]} == {f"{n}.mp4" for n in range(4)}
    assert all(len(batch["images"]) == 2 for batch in batches)
    ledger = (tmp_path / "out/bad_samples.jsonl").read_text()
    assert all(name in ledger for name in broken)
    with pytest.raises(DataError, match="empty.mp4"):
        evaluation_batches(cfg)


@pytest.mark.parametrize(
    ("frames", "cap", "training", "evaluation"),
    [(None, 0, 768, 768), (1, 512, 512, 768), (3, 0, 192, 192), (8, 0, 192, 192), ("video", 0, 192, 192)],
)
def test_the_batch_grows_where_samples_have_fewer_frames(tmp_path, frames, cap, training, evaluation):
    data = captioned(tmp_path, [5]) if frames == "video" else captioned(tmp_path, [], ["a.png"])
    chain = [sampling(NUM_FRAMES=frames)] if isinstance(frames, int) else []
    cfg = config(tmp_path, data, BATCH_SIZE=192, BATCH_FRAMES=4, MAX_BATCH_SIZE=cap, TRANSFORMS=chain)
    assert (RunSetup(cfg).task("t").batch_size, RunSetup(cfg).task("t", "val").batch_size) == (
        training,
        evaluation,
    )


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        with open(self.translate_path(self.path), "rb") as file:
            content = file.read()
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1]
        self.server.sent += len(part)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(part))
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *arguments):
        pass


def test_an_indexed_remote_video_is_not_downloaded_whole(tmp_path):
    options = {"qp": "1", "g": "10", "preset": "ultrafast"}
    path = write_video(tmp_path / "a.mp4", [painted_frame(n, (96, 160)) for n in range(300)], options=options)
    handler = functools.partial(RangeHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        data = captioned(tmp_path, [], [f"http://127.0.0.1:{server.server_port}/a.mp4"])
        for _ in ("cold", "warm"):
            server.sent = 0
            (batch,) = evaluation_batches(config(tmp_path, data, TRANSFORMS=[sampling(NUM_FRAMES=2)]))
        server.shutdown()
    assert numbers_in(batch["images"][0]) == [0, 299]
    assert 0 < server.sent < os.path.getsize(path) / 4


def test_a_read_holds_no_more_for_a_long_video(tmp_path):
    peaks = []
    for count in (50, 2000):
        frames = list(itertools.islice(itertools.cycle(map(painted_frame, range(50))), count))
        path = write_video(tmp_path / f"{count}.mp4", frames, options={"preset": "ultrafast", "g": "25"})
        VideoFrames(path).read([0])
        tracemalloc.start()
        VideoFrames(path).read([24, count - 1])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_two_samplings_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="listed twice"):
        training_batches(
            config(tmp_path, captioned(tmp_path, [5, 5]), TRANSFORMS=[sampling(), sampling()]), 1
        )
