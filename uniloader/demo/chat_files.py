"""The chat demo's folder: its config and model, and quizzes written as conversations and as VQA files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uniloader.demo.chat_model import save_chat_model
from uniloader.demo.folder import Sizes, draw_once, save_image, write_config
from uniloader.demo.questions import Question, Quiz, one_scene_quiz, text_quiz, two_scene_quiz
from uniloader.utils import atomic

_DATA_VERSION = 1
_CONVERSATIONS = (one_scene_quiz, two_scene_quiz) * 7 + (text_quiz,)
_MOST_TURNS = 3


class _Row(NamedTuple):
    """The ids of a quiz's saved images, and its questions. A VQA file takes the first of those."""

    image_ids: list[int]
    questions: list[Question]


def write_chat_demo(
    folder: str | os.PathLike[str], train_size: int = 4000, test_size: int = 200, seed: int = 0
) -> Path:
    """Draw the chat demo's datasets, build its untrained model, and write a config that trains it on them.

    Data that was drawn with the same arguments is not drawn again, and a config that exists is kept.

    Args:
        folder: Gets `chat_data/` and `chat.yaml`, and is the config's `OUTPUT_DIR`.
        train_size, test_size: The number of training and of held-out rows in each dataset.
        seed: Decides the scenes, the questions and the model's first weights.

    Returns:
        The path of the config.
    """
    folder = Path(folder).expanduser().absolute()
    data = folder / "chat_data"
    draw_once(_write_data, data, {"train": train_size, "test": test_size}, seed, _DATA_VERSION)
    return write_config(folder / "chat.yaml", "chat.yaml", data, train_size)


def _write_data(data: Path, sizes: Sizes, seed: int) -> None:
    album, texts = _Album(data / "images"), set[str]()
    for number, (split, count) in enumerate(sizes.items()):
        rng = np.random.default_rng([seed, number])
        chats = [album.add(_CONVERSATIONS[row % len(_CONVERSATIONS)](rng)) for row in range(count)]
        _write_conversations(data / f"conversations_{split}.json", chats)
        singles = [album.add(one_scene_quiz(rng)) for _ in range(count)]
        _write_vqa(data / "vqa", split, singles)
        if split == "train":
            texts.update(t for row in chats + singles for q in row.questions for t in (q.text, q.answer))
        else:
            pairs = [album.add(two_scene_quiz(rng)) for _ in range(count)]
            _write_vqa(data / "vqa", "shuffled", _with_other_images(singles))
            _write_table(data / "vqa" / "pairs_test.parquet", pairs)
            _write_table(data / "vqa" / "pairs_shuffled.parquet", _with_other_images(pairs))
    save_chat_model(data / "model", texts, seed)


class _Album:
    """A folder of numbered images."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def add(self, quiz: Quiz) -> _Row:
        image_ids = list(range(self._count + 1, self._count + 1 + len(quiz.scenes)))
        self._count += len(image_ids)
        for image_id, scene in zip(image_ids, quiz.scenes, strict=True):
            save_image(scene, self._folder / _image_name(image_id))
        return _Row(image_ids, quiz.questions)


def _image_name(image_id: int) -> str:
    return f"{image_id:012}.jpg"


def _with_other_images(rows: Sequence[_Row]) -> list[_Row]:
    """Each row gets the images of the next with its kind of question, so that they still suit that kind."""
    shuffled = list(rows)
    for kind in {row.questions[0].kind for row in rows}:
        alike = [number for number, row in enumerate(rows) if row.questions[0].kind == kind]
        for number, other in zip(alike, alike[1:] + alike[:1], strict=True):
            shuffled[number] = rows[number]._replace(image_ids=rows[other].image_ids)
    return shuffled


def _write_conversations(file: Path, rows: Sequence[_Row]) -> None:
    """In LLaVA's form, where `image` is one name, a list of them, or absent."""
    entries = []
    for number, row in enumerate(rows):
        names, turns = [_image_name(image_id) for image_id in row.image_ids], list[dict[str, str]]()
        for question in row.questions[:_MOST_TURNS]:
            markers = "" if turns else "<image>\n" * len(names)
            turns.append({"from": "human", "value": markers + question.text})
            turns.append({"from": "gpt", "value": question.answer})
        image = {"image": names if len(names) > 1 else names[0]} if names else {}
        entries.append({"id": str(number), **image, "conversations": turns})
    atomic.write_text(file, json.dumps(entries, indent=1))


def _write_vqa(folder: Path, split: str, rows: Sequence[_Row]) -> None:
    """`questions_<split>.json` and `annotations_<split>.json` in VQAv2's form, with one answer each."""
    files: dict[str, list[dict[str, Any]]] = {"questions": [], "annotations": []}
    for number, ((image_id,), (question, *_)) in enumerate(rows):
        ids = {"question_id": number, "image_id": image_id}
        answers = [{"answer": question.answer}]
        files["questions"].append(ids | {"question": question.text})
        files["annotations"].append(ids | {"answer_type": question.kind, "answers": answers})
    for name, entries in files.items():
        atomic.write_text(folder / f"{name}_{split}.json", json.dumps({name: entries}))


def _write_table(file: Path, rows: Sequence[_Row]) -> None:
    """A Parquet table, as VQAv2's form has no room for a second image."""
    entries = [
        {
            "images": [_image_name(image_id) for image_id in image_ids],
            "question": question.text,
            "answers": [question.answer],
        }
        for image_ids, (question, *_) in rows
    ]
    pq.write_table(pa.Table.from_pylist(entries), file)
