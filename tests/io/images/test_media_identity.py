from pathlib import Path

import pytest

from uniloader import Record
from uniloader.datasets.wrappers.subset import Subset
from uniloader.io.images.media import media_identity


def identity(**fields):
    return media_identity(Record(key="k", **fields))


def test_it_is_the_media_id_or_else_the_location():
    assert identity(image="/a.jpg") == identity(image=Path("/a.jpg")) != identity(image="/b.jpg")
    assert identity(image="/a.jpg", media_id="7") == identity(image=b"bytes", media_id="7") == "7"
    assert identity(video=["/0.jpg", "/1.jpg"]) != identity(video=["/0.jpg", "/2.jpg"])


@pytest.mark.parametrize("fields", [{}, {"image": b"bytes"}, {"video": ["/0.jpg", b"bytes"]}])
def test_media_in_memory_has_none(fields):
    assert identity(**fields) is None


def test_clips_differ_but_a_subset_keeps_their_video_whole():
    clips = [Record(key=str(i), video=f"/{i % 2}.mp4", start=i, end=i + 1) for i in range(4)]
    assert len(set(map(media_identity, clips))) == 4
    assert Subset(clips, count=1, by="picture", prefix=True).indices.tolist() == [0, 2]
