import numpy as np
import pytest

from tests.io.video.painted import numbers_in, painted_frame, write_video
from uniloader import ConfigError, Record, Sample
from uniloader.io.video.clip import BLANK, Clip, open_clip
from uniloader.transforms.canvas import Canvas
from uniloader.transforms.temporal import SampleFrames, spread


def chosen(transform, clip, seed=0):
    canvas = Canvas(Clip.of_images([None] * clip) if isinstance(clip, int) else clip)
    transform.draw(canvas, Sample(record=Record(key="a")), np.random.default_rng(seed))
    return canvas.source.chosen


def test_spread_rounds_halves_to_even():
    assert (spread(0, 5, 1), spread(0, 7, 1), spread(0, 3, 7)) == ([2], [4], [0, 0, 1, 2, 2, 2, 3])
    with pytest.raises(ConfigError):
        spread(0, 5, 0)


@pytest.mark.parametrize(
    ("stored", "wanted", "evaluation", "stride", "by_start"),
    [
        (32, 4, [0, 10, 21, 31], 8, {0: [0, 8, 16, 24], 7: [7, 15, 23, 31]}),
        (10, 4, [0, 3, 6, 9], 3, {0: [0, 3, 6, 9], 1: [1, 4, 6, 9], 2: [2, 4, 7, 9]}),
        (
            32,
            5,
            [0, 8, 16, 23, 31],
            7,
            {0: [0, 7, 14, 21, 28], 4: [4, 11, 18, 24, 31], 6: [6, 12, 18, 25, 31]},
        ),
        (5, 4, [0, 1, 3, 4], 2, {0: [0, 1, 3, 4], 1: [1, 2, 3, 4]}),
        (6, 1, [2], 6, {start: [start] for start in range(6)}),
        (4, 4, [0, 1, 2, 3], 1, {0: [0, 1, 2, 3]}),
        (3, 4, [0, 1, 1, 2], 1, {0: [0, 1, 1, 2]}),
        (1, 4, [0, 0, 0, 0], 1, {0: [0, 0, 0, 0]}),
    ],
)
def test_worked_examples(stored, wanted, evaluation, stride, by_start):
    assert chosen(SampleFrames(wanted).for_test(), stored) == evaluation
    every = np.reshape(chosen(SampleFrames(wanted, test_clips="all").for_test(), stored), (stride, wanted))
    assert {start: every[start].tolist() for start in by_start} == by_start
    drawn = {tuple(chosen(SampleFrames(wanted, test_clips="all"), stored, seed)) for seed in range(60)}
    assert drawn == set(map(tuple, every.tolist()))


def test_a_number_of_test_clips_spreads_their_starts():
    assert chosen(SampleFrames(2, test_clips=3).for_test(), 10) == [0, 5, 2, 7, 4, 9]


def test_sampling_by_rate_takes_the_frames_on_screen(tmp_path):
    times = [500, 510, 520, 560, 570, 580, 590, 600]
    clip = open_clip(Record(key="a", video=write_video(tmp_path / "a.mp4", 8, times=times)))
    drawn = {tuple(chosen(SampleFrames(4, fps=4), clip, seed)) for seed in range(20)}
    assert drawn == {(0, 2, 2, 4), (1, 2, 3, 5), (2, 2, 4, 6)}
    assert chosen(SampleFrames(4, fps=4).for_test(), clip) == [1, 2, 3, 5]
    assert chosen(SampleFrames(4, fps=2), clip) == [0, 2, 7, 7]
    assert chosen(SampleFrames(4, fps=2, short="pad"), clip) == [0, 2, 7, BLANK]


def test_a_list_of_frames_needs_its_rate():
    tiles = SampleFrames(3, fps=5, stored_fps=10, test_clips="all").for_test()
    assert chosen(tiles, 12) == [0, 2, 4, 7, 9, 11]
    with pytest.raises(ConfigError, match="STORED_FPS"):
        chosen(SampleFrames(fps=5), 12)


def test_as_a_plain_transform():
    sample = Sample(record=Record(key="a"), image=np.stack([painted_frame(n) for n in range(10)]))
    assert numbers_in(SampleFrames().for_test()(sample, np.random.default_rng(0)).image) == [0, 3, 6, 9]


@pytest.mark.parametrize("option", ["num_frames", "fps", "stored_fps", "test_clips"])
def test_zero_is_refused(option):
    with pytest.raises(ConfigError, match=option.upper()):
        SampleFrames(**{option: 0})
