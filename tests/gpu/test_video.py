"""Decoding videos on the device, with TorchCodec."""

import numpy as np
import pytest

from tests.io.video.painted import numbers_in, painted_frame, write_video
from tests.loader.video.setups import CAPTIONS, config, training_batches
from uniloader import ConfigError
from uniloader.io.video import torchcodec_decoder
from uniloader.io.video.clip import VideoFrames
from uniloader.io.video.decoding import Decoding


@pytest.fixture(autouse=True)
def torchcodec(device):
    try:
        torchcodec_decoder.decoder_class()
    except ConfigError as error:
        pytest.skip(str(error))


def frames(count):
    """Enlarged, as NVDEC takes no tiny video, for which TorchCodec would quietly use the CPU."""
    return [painted_frame(number).repeat(4, 0).repeat(4, 1) for number in range(count)]


@pytest.mark.parametrize("kind", [{}, {"turns": 1}, {"times": [700 + n * n for n in range(30)]}])
def test_it_gives_the_frames_that_pyav_does(tmp_path, device, kind):
    path, numbers = write_video(tmp_path / "a.mp4", frames(30), **kind), [1, 13, 29]
    found = VideoFrames(path, Decoding("torchcodec", str(device))).read(numbers)
    assert numbers_in(found) == numbers
    assert np.abs(found.astype(int) - VideoFrames(path).read(numbers)).mean() < 3  # a GPU rounds otherwise


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_decodes_there(tmp_path, device, workers):
    for number, count in enumerate([30, 20]):
        write_video(tmp_path / f"{number}.mp4", frames(count))
    (tmp_path / "clips.csv").write_text("image,caption\n0.mp4,a dog\n1.mp4,a dog\n")
    options = ("VIDEO.DECODER", "torchcodec", "VIDEO.DEVICE", device.type)
    options += ("DATALOADER.NUM_WORKERS", workers, "DATALOADER.START_METHOD", "spawn")
    (batch,) = training_batches(config(tmp_path, CAPTIONS, *options, TYPE="Caption"), 1, device=device)
    (expected,) = training_batches(config(tmp_path, CAPTIONS, TYPE="Caption"), 1)
    assert batch["images"].device == device and batch["keys"] == expected["keys"]
    assert list(map(numbers_in, batch["images"].cpu())) == list(map(numbers_in, expected["images"]))
