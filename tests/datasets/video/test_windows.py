import pickle

import numpy as np
import pytest

from tests.io.video.painted import numbers_in, painted_frame, sequential_frames, write_frames, write_video
from uniloader import ConfigError, DataError
from uniloader.datasets.video.frame_folder import FrameFolder
from uniloader.datasets.video.video_folder import VideoFolder
from uniloader.io.video.clip import open_clip


def pixels(record):
    return open_clip(record).decode()[0]


def test_windows_are_numbered_file_by_file(tmp_path, caplog):
    for name, count in {"c.mp4": 4, "a.mp4": 5, "b.mp4": 2, "deeper/d.mp4": 9}.items():
        write_video(tmp_path / name, count)
    dataset = pickle.loads(pickle.dumps(VideoFolder(str(tmp_path))))
    assert [record.key for record in dataset] == ["a.mp4#0", "a.mp4#1", "a.mp4#2", "c.mp4#0", "c.mp4#1"]
    assert [numbers_in(pixels(dataset[i])) for i in (2, 3)] == [[2, 3, 4], [0, 1, 2]]
    assert "b.mp4, which has 2 frames" in caplog.text
    assert [r.key for r in VideoFolder(str(tmp_path), 2, stride=3)] == [
        "a.mp4#0",
        "a.mp4#3",
        "b.mp4#0",
        "c.mp4#0",
    ]


def test_frames_sort_by_number_and_stay_in_their_scene(tmp_path):
    write_frames(tmp_path / "a", map(painted_frame, range(10)), "frame{}.png")
    write_frames(tmp_path / "b", map(painted_frame, range(20, 28)), "{:05d}.jpg")
    dataset = FrameFolder(str(tmp_path))
    assert len(dataset) == 14
    assert [numbers_in(pixels(dataset[i])) for i in (7, 8, 13)] == [[7, 8, 9], [20, 21, 22], [25, 26, 27]]
    (tmp_path / "b/1.png").write_bytes(b"")
    with pytest.raises(DataError, match="b holds a frame twice"):
        FrameFolder(str(tmp_path))


def test_a_video_and_its_extracted_frames_give_the_same_windows(tmp_path):
    for name, count in {"a": 15, "a-b": 6}.items():
        video = write_video(tmp_path / f"videos/val/{name}.mp4", count)
        write_frames(tmp_path / f"frames/val/{name}", sequential_frames(video))
    videos = VideoFolder(str(tmp_path / "videos"), 4, stage="test")
    frames = FrameFolder(str(tmp_path / "frames"), 4, stage="test")
    assert len(videos) == len(frames) == 15
    assert all(np.array_equal(pixels(a), pixels(b)) for a, b in zip(videos, frames, strict=True))


def test_a_broken_file_is_named_on_every_run_until_it_is_mended(tmp_path, caplog):
    write_video(tmp_path / "a.mp4", 4)
    (tmp_path / "b.mp4").write_bytes(b"")
    for _ in range(2):
        caplog.clear()
        dataset = VideoFolder(str(tmp_path))
        assert len(dataset) == 2
        assert "b.mp4: the file is empty" in caplog.text
    write_video(tmp_path / "b.mp4", 4)
    assert len(mended := VideoFolder(str(tmp_path))) == 4
    assert mended.fingerprint() != dataset.fingerprint()


@pytest.mark.parametrize("kind", [VideoFolder, FrameFolder])
def test_folders_without_a_window(tmp_path, kind):
    with pytest.raises(DataError, match="there are no"):
        kind(str(tmp_path))
    write_frames(tmp_path / "a", sequential_frames(write_video(tmp_path / "a.mp4", 2)))
    with pytest.raises(DataError, match="The longest has 2"):
        kind(str(tmp_path))
    with pytest.raises(ConfigError, match="LENGTH"):
        kind(str(tmp_path), 0)
