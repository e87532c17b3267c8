import copy
import pickle

import pytest

from tests.datasets.conversation_rows import IMAGE, VIDEO, turn
from uniloader.structures.messages import (
    MarkerError,
    UnreadableMessages,
    with_media_placed,
    with_parts,
    without_markers,
)


@pytest.mark.parametrize(
    ("content", "images", "placed"),
    [
        (["<image>\nWho?"], 1, [IMAGE, "Who?"]),
        (["<image> Who?"], 1, [IMAGE, "Who?"]),
        (["<image>\r\nWho?"], 1, [IMAGE, "Who?"]),
        (["<ImageHere>Who?"], 1, [IMAGE, "Who?"]),
        (["Who?\n<IMG_CONTEXT>"], 1, ["Who?", IMAGE]),
        (["<image>\n<image>\nWho?\n"], 2, [IMAGE, IMAGE, "Who?\n"]),
        (["<image>\n"], 1, [IMAGE]),
        (["Is <image> like <image>?"], 2, ["Is ", IMAGE, " like ", IMAGE, "?"]),
        (["One:\n<image>\nTwo"], 1, ["One:\n", IMAGE, "\nTwo"]),
        ([" Who?"], 2, [IMAGE, IMAGE, " Who?"]),
        ([""], 1, [IMAGE]),
        ([IMAGE, "<image>\nWho?"], 1, [IMAGE, "Who?"]),
        ([IMAGE, "<image>"], 1, [IMAGE]),
        ([IMAGE, "Is <image> red?"], 1, [IMAGE, "Is red?"]),
        ([IMAGE, "Is<image>red?"], 1, [IMAGE, "Is red?"]),
        ([IMAGE, "<image>Who?"], 2, [IMAGE, IMAGE, "Who?"]),
    ],
)
def test_markers_become_parts(content, images, placed):
    messages = [turn("system", "Be brief."), turn("user", *content), turn("assistant", "Ann")]
    before = copy.deepcopy(messages)
    result = with_media_placed(messages, images, 0)
    assert result == [messages[0], turn("user", *placed), messages[2]]
    assert messages == before
    assert with_media_placed(result, images, 0) == result


def test_images_and_videos_each_take_their_own_markers():
    messages = [turn("user", "<video>\n<image>\nWhich?")]
    assert with_media_placed(messages, 1, 1) == [turn("user", VIDEO, IMAGE, "Which?")]
    assert with_media_placed([turn("user", "Which?")], 1, 1) == [turn("user", IMAGE, VIDEO, "Which?")]


def test_a_doubled_picture_may_be_followed_by_a_plain_marker():
    messages = [turn("user", IMAGE, "<image>A"), turn("assistant", "a"), turn("user", "B<image>")]
    assert with_media_placed(messages, 2, 0) == [
        turn("user", IMAGE, "A"),
        messages[1],
        turn("user", "B", IMAGE),
    ]


def test_an_assistants_marker_is_text_unless_a_file_is_left():
    messages = [turn("user", "<image>Which tag?"), turn("assistant", "Use <image> or <video>.")]
    assert with_media_placed(messages, 1, 0) == [turn("user", IMAGE, "Which tag?"), messages[1]]
    assert with_media_placed(messages, 2, 0)[1] == turn("assistant", "Use ", IMAGE, " or <video>.")


def test_pictures_get_a_user_turn_if_there_is_none():
    messages = [turn("system", "Describe."), turn("assistant", "A dog.")]
    assert with_media_placed(messages, 1, 0) == [messages[0], turn("user", IMAGE), messages[1]]


@pytest.mark.parametrize(
    ("content", "images", "videos", "problem"),
    [
        (["<image>"], 0, 0, "marks 1 image, but has 0"),
        (["<image>"], 2, 0, "marks 1 image, but has 2"),
        (["<image><image>"], 1, 0, "marks 2 images, but has 1"),
        ([IMAGE, IMAGE], 1, 0, "marks 2 images, but has 1"),
        (["<video>"], 1, 0, "marks 1 video, but has 0"),
        (["<image>"], 0, 1, "marks 1 image, but has 0. It has only 1 video: for each video write <video>"),
    ],
)
def test_any_other_mismatch_is_refused(content, images, videos, problem):
    with pytest.raises(MarkerError, match=problem):
        with_media_placed([turn("user", *content)], images, videos)


def test_no_turn_is_left_without_parts():
    assert without_markers([turn("user", "<image>")], "image") == [turn("user", "")]
    assert with_parts([{"role": "user", "content": c} for c in (None, [], "")]) == [turn("user", "")] * 3


@pytest.mark.parametrize("look", [len, list, bool, with_parts, lambda messages: messages[-1]])
def test_unreadable_messages_raise_when_they_are_used(look):
    messages = pickle.loads(pickle.dumps(UnreadableMessages(MarkerError("row 3"))))
    with pytest.raises(MarkerError, match=r"^row 3$"):
        look(messages)
