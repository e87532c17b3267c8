"""Lengths: right with no pixel decoded, and cached under all that they depend on."""

import functools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.io.video.painted import write_video
from tests.packing.rows import config, conversations, passes, stream_of, unpacked, words
from tests.processing import data
from tests.processing.chats import IMAGE, VIDEO, exchange, picture, record
from tests.tiny_models import CHAT_TEMPLATE
from uniloader import DataError, Record
from uniloader.cli import main
from uniloader.io.images import decoding
from uniloader.io.images.decoding import image_size, open_image
from uniloader.io.video.decoding import Decoding
from uniloader.loader.build import build_stream
from uniloader.loader.lengths import cache
from uniloader.loader.lengths.identity import described
from uniloader.loader.run_setup import RunSetup
from uniloader.processing import HuggingFaceProcessor
from uniloader.processing.chat import ChatEncoder
from uniloader.tasks import Chat
from uniloader.utils.topology import Topology

NO_END = CHAT_TEMPLATE.replace("<|end|>", "")


def longest(cfg, count=1):
    """The most tokens that each record has in so many unpacked passes."""
    found = [[b["inputs"]["input_ids"].shape[1] for b in batches] for batches in passes(unpacked(cfg), count)]
    return np.max(found, axis=0).tolist()


def measured(cfg):
    return stream_of(cfg).lengths.tokens.tolist()


def captioned(count):
    rngs = map(np.random.default_rng, range(count))
    return [
        Record(
            key=key,
            image=picture(key, rng.integers(40, 120, 2).tolist()),
            captions=[words(rng, 9) for _ in range(2)],
            question=words(rng, 5),
            answers=[words(rng, 4) for _ in range(2)],
            extra={"tag": words(rng, 12)},
        )
        for key, rng in enumerate(rngs)
    ]


@pytest.mark.parametrize(
    "model",
    [("llava",), ("llava", NO_END), ("smolvlm",), ("qwen_vl",), ("qwen_vl", "3"), ("llama",)],
    ids=str,
)
def test_a_conversations_length_is_exact(tmp_path, tiny, model):
    cfg = config(tmp_path, tiny(*model), conversations(24, 3 * (model != ("llama",))), tokens=999)
    assert measured(cfg) == longest(cfg)


def test_a_processor_whose_formula_is_wrong_is_asked_for_each_size(tmp_path, tiny, monkeypatch):
    cfg = config(tmp_path, tiny("qwen_vl"), conversations(16), tokens=999)
    own = type(RunSetup(cfg).task("t").processor.processor)
    formula = own._get_num_multimodal_tokens
    monkeypatch.setattr(own, "_get_num_multimodal_tokens", lambda self, **_: formula(self, [(28, 28)]))
    assert measured(cfg) == longest(cfg)


@pytest.mark.parametrize("loss_on", ["assistant", "last", "all"])
@pytest.mark.parametrize("limit", [45, 60])
def test_a_cut_conversation_has_a_close_upper_bound(tmp_path, tiny, loss_on, limit):
    records = [own for own in conversations(40, 1) if loss_on != "last" or len(own.messages) == 2]
    cfg = config(tmp_path, tiny("llava"), records, {"LOSS_ON": loss_on, "MAX_LENGTH": limit})
    spare = np.subtract(measured(cfg), longest(cfg))
    assert spare.min() == 0 and (spare == 0).mean() > 0.7 and max(measured(cfg)) <= limit


@pytest.mark.parametrize("kind", ["Caption", "Vqa", {"NAME": "Caption", "MAX_LENGTH": 4}], ids=str)
@pytest.mark.parametrize("model", [("qwen_vl",), ("llava", None)], ids=str)
def test_the_longest_caption_or_answer_counts(tmp_path, tiny, model, kind):
    cfg = config(tmp_path, tiny(*model), captioned(6), kind)
    assert measured(cfg) == longest(cfg, 10)


@pytest.mark.parametrize(
    "transforms",
    [
        [
            {
                "NAME": "RandomChoice",
                "CHOICES": [{"NAME": "Resize", "SIZE": 28}, {"NAME": "RandomCrop", "SIZE": 84}],
            }
        ],
        [{"NAME": "ResizeShortestEdge", "SIZE": [28, 56]}],
        [{"NAME": "RandomSwapText"}, {"NAME": "JoinText", "SEPARATOR": "and"}],
        [v2.ColorJitter(0.5), v2.Resize((56, 84))],
        [lambda sample, rng: replace(sample, text=f"{sample.text} {sample.text}", image=sample.image[:30])],
    ],
    ids=["choice", "sizes", "texts", "torchvision", "own"],
)
def test_the_longest_outcome_of_the_transforms_counts(tmp_path, tiny, transforms, caplog):
    cfg = config(tmp_path, tiny("qwen_vl"), captioned(3), "Caption", task={"TRANSFORMS": transforms})
    assert measured(cfg) == longest(cfg, 24) and "at random" not in caplog.text


def test_a_paragraph_has_an_upper_bound(tmp_path, tiny):
    cfg = config(tmp_path, tiny("llava"), captioned(4), "Caption", task={"TRANSFORMS": ["Paragraph"]})
    assert set(np.subtract(measured(cfg), longest(cfg, 20))) <= set(range(12))


def sometimes_longer(sample, rng):
    sample.text += " dog" * 5 * int(rng.random() < 0.7)
    return sample


def test_a_users_random_transform_is_drawn_several_times(tmp_path, tiny, caplog):
    cfg = config(tmp_path, tiny("llava"), captioned(4), "Caption", task={"TRANSFORMS": [sometimes_longer]})
    assert measured(cfg) == longest(cfg, 20) and "longest of 8 draws" in caplog.text


def by_its_path(sample, rng):
    sample.text += " dog" * 9 * sample.record.image.endswith("1.png")
    return sample


def refusing_black(sample, rng):
    if not sample.image.any():
        raise DataError("it is black.")
    return sample


def trimmed(sample, rng):
    sample.image = sample.image[: np.flatnonzero(sample.image.any((1, 2))).max() // 2]
    return sample


@pytest.mark.parametrize("transform", [by_its_path, refusing_black, trimmed])
def test_a_users_transform_sees_the_record_and_if_need_be_its_pixels(tmp_path, tiny, transform):
    cfg = data.config(tmp_path, tiny("qwen_vl"), {"TYPE": "Caption", "PACK": {"MAX_TOKENS": 200}})
    cfg.TASKS.t.TRANSFORMS = [transform]
    assert measured(cfg) == longest(cfg, 8)


def test_a_subclass_is_measured_by_its_own_encode(tmp_path, tiny):
    class Prompted(Chat):
        def encode(self, sample, rng):
            sample.messages = [{"role": "system", "content": "one sentence"}, *sample.messages]
            return super().encode(sample, rng)

    cfg = config(tmp_path, tiny("qwen_vl"), conversations(8), Prompted)
    assert measured(cfg) == longest(cfg) != measured(config(tmp_path, tiny("qwen_vl"), conversations(8)))


@pytest.mark.parametrize("model", [("qwen_vl",), ("qwen_vl", "3"), ("llava",)], ids=str)
def test_nothing_is_decoded_and_frames_count_as_images(tmp_path, tiny, monkeypatch, model):
    for name in ("a.jpg", "b.png"):
        Image.fromarray(picture(1, (60, 110))).save(tmp_path / name)
    records = [
        record(
            exchange((IMAGE, IMAGE, "a"), "cat"), 0, images=[str(tmp_path / n) for n in ("a.jpg", "b.png")]
        ),
        record(exchange((VIDEO, "a"), "dog"), 1, videos=[write_video(tmp_path / "a.mp4", 76)]),
    ]
    task = {"TRANSFORMS": [{"NAME": "SampleFrames", "NUM_FRAMES": 6}, {"NAME": "Resize", "SIZE": 56}]}
    cfg = config(tmp_path, tiny(*model), records, tokens=999, images=8, task=task)
    expected = longest(cfg)
    for owner, name in ((decoding._JpegImage, "decode"), (decoding, "_decode"), (Decoding, "read")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("pixels were decoded"))
    lengths = stream_of(cfg).lengths
    assert (lengths.tokens.tolist(), lengths.images.tolist()) == (expected, [2, 6])


def test_a_size_from_the_start_of_a_file_is_that_of_the_whole(tmp_path):
    noise, exif = Image.fromarray(picture(0, (300, 400))), Image.Exif()
    exif[274] = 6
    noise.save(tmp_path / "turned.jpg", exif=exif, quality=100)
    noise.save(tmp_path / "late.jpg", exif=exif, icc_profile=bytes(200_000))
    assert [image_size(tmp_path / name) for name in ("turned.jpg", "late.jpg")] == [(400, 300)] * 2


def test_real_images_have_their_sizes(real_data):
    files = [file for name in ("images-exif", "images-pillow") for file in (real_data / name).rglob("*.jpg")]

    def size_or_error(size_of, file):
        try:
            return size_of(file)
        except DataError as error:
            return str(error)

    whole = [size_or_error(lambda file: open_image(file).size, file) for file in files]
    assert len(files) > 10 and [size_or_error(image_size, file) for file in files] == whole


@pytest.fixture
def on_disk(tmp_path, tiny):
    """A config of files, with a model's folder of its own."""
    rows = []
    for key in range(40):
        Image.fromarray(picture(key)).save(tmp_path / f"{key}.png")
        turns = [{"from": "human", "value": "<image> a"}, {"from": "gpt", "value": "cat " * key}]
        rows.append({"id": key, "image": f"{key}.png", "conversations": turns})
    (tmp_path / "a.json").write_text(json.dumps(rows))
    cfg = config(tmp_path, shutil.copytree(tiny("qwen_vl"), tmp_path / "model"), conversations(1))
    cfg.TASKS.t.TRAIN = {"NAME": "Conversations", "ANNOTATIONS": str(tmp_path / "a.json")}
    return cfg


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


CHANGES = {
    "text": lambda cfg, folder: edit(folder / "a.json", '"cat "', '"dog dog "'),
    "image": lambda cfg, folder: Image.new("RGB", (28, 28)).save(folder / "1.png"),
    "missing image": lambda cfg, folder: (folder / "1.png").unlink(),
    "template": lambda cfg, folder: edit(folder / "model/chat_template.jinja", "<|start|>", "<|start|>a"),
    "processor": lambda cfg, folder: cfg.update(PROCESSOR={"OPTIONS": {"max_pixels": 28 * 56}}),
    "transform": lambda cfg, folder: cfg.TASKS.t.update(TRANSFORMS=[{"NAME": "Resize", "SIZE": 28}]),
    "option": lambda cfg, folder: cfg.TASKS.t.update(TYPE={"NAME": "Chat", "MAX_LENGTH": 58}),
    "limit": lambda cfg, folder: cfg.TASKS.t.PACK.update(MAX_TOKENS=58),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_follows_each_change(on_disk, tmp_path, change, monkeypatch):
    monkeypatch.setattr("uniloader.loader.lengths.identity._RECORDS_MEASURED", 0)  # these alone would tell
    before = measured(on_disk)
    CHANGES[change](on_disk, tmp_path)
    after = measured(on_disk)
    on_disk.CACHE_DIR = str(tmp_path / "empty")
    assert before != after == measured(on_disk)


def test_the_cache_follows_a_list_and_the_state_of_a_users_transform(tmp_path, tiny, monkeypatch):
    class Suffix:
        def __init__(self, text):
            self.text = text

        def __call__(self, sample, rng):
            return replace(sample, record=replace(sample.record, question=sample.record.question + self.text))

    for name in ("_RECORDS_MEASURED", "_RECORDS_READ"):
        monkeypatch.setattr(f"uniloader.loader.lengths.identity.{name}", 0)
    records, found = captioned(4), []
    for question, suffix in (("a", ""), ("a cat", ""), ("a cat", " dog")):
        records[1] = replace(records[1], question=question)
        cfg = config(tmp_path, tiny("llava"), list(records), "Vqa", task={"TRANSFORMS": [Suffix(suffix)]})
        found.append(measured(cfg)[1])
    assert found == [found[0], found[0] + 1, found[0] + 2]


class Holder:
    def __init__(self, value):
        self.value = value

    def method(self):
        return self.value


@pytest.mark.parametrize(
    "make",
    [
        lambda n: re.compile("a" * 300 + str(n)),
        lambda n: {"a", str(n)},
        lambda n: Path(str(n)),
        lambda n: np.arange(3) * n,
        lambda n: torch.arange(3) * n,
        np.int64,
        lambda n: lambda: n,
        lambda n: Holder(n).method,
        lambda n: functools.partial(max, n),
    ],
)
def test_a_transforms_state_is_told_apart_whatever_its_type(make):
    first, same, other = (described(Holder(make(n))) for n in (1, 1, 2))
    assert first == same != other


def test_a_record_may_hold_itself(tmp_path, tiny):
    extra = {}
    extra.update(dict.fromkeys("abcdefgh", extra))
    cfg = config(tmp_path, tiny("llama"), [replace(own, extra=extra) for own in conversations(4, 0)])
    assert measured(cfg) == longest(cfg)


def test_the_images_that_a_table_names_are_watched(tmp_path, tiny):
    for key in range(40):
        Image.fromarray(picture(key)).save(tmp_path / f"{key}.png")
    table = pa.table({"image": [str(tmp_path / f"{key}.png") for key in range(40)], "caption": ["a"] * 40})
    pq.write_table(table, tmp_path / "a.parquet")
    cfg = config(tmp_path, tiny("qwen_vl"), conversations(1), "Caption")
    cfg.TASKS.t.TRAIN = {"NAME": "ParquetDataset", "FILES": str(tmp_path / "a.parquet")}
    before = measured(cfg)
    Image.new("RGB", (28, 28)).save(tmp_path / "34.png")
    assert before != measured(cfg) == longest(cfg)


def test_a_mended_record_is_measured_although_the_cache_is_kept(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("uniloader.loader.lengths.identity._RECORDS_READ", 0)
    (tmp_path / "1.png").rename(tmp_path / "away")
    assert measured(on_disk)[1] == 0
    (tmp_path / "away").rename(tmp_path / "1.png")
    assert measured(on_disk) == longest(on_disk)


def test_ranks_start_at_different_files_and_a_stopped_build_goes_on(on_disk, monkeypatch, caplog):
    monkeypatch.setattr(cache, "_RECORDS_PER_FILE", 10)
    rows = cache._Dataset._rows

    def stopping(self, indices, *others):
        if indices.start == 0:
            raise KeyboardInterrupt
        return rows(self, indices, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache._Dataset, "_rows", stopping)
        build_stream(RunSetup(on_disk, Topology(1, 2)).task("t"))
    caplog.clear()
    with caplog.at_level("INFO", "uniloader"):
        assert measured(on_disk) == longest(on_disk)
    assert [line.rpartition("measuring ")[2] for line in caplog.messages if "measuring" in line] == [
        "1 to 10 of 40.",
        "11 to 20 of 40.",
    ]


def test_index_measures_ahead_of_the_run(on_disk, tmp_path, capsys, caplog, monkeypatch):
    (tmp_path / "1.png").unlink()
    on_disk.TASKS.t.TEST = {"val": on_disk.TASKS.t.TRAIN}
    (file := tmp_path / "config.yaml").write_text(on_disk.dump())
    counted, count = [], ChatEncoder.count
    monkeypatch.setattr(ChatEncoder, "count", lambda *given: counted.append(1) or count(*given))
    calls = []
    for more in ([], [], ["--rebuild"]):
        assert main(["index", "--config-file", str(file), *more, "DATALOADER.NUM_WORKERS=0"]) == 0
        calls.append(len(counted) - sum(calls))
    assert calls == [16 + 39, 16, 16 + 39]
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("t/")][:2] == [
        f"t/train: 40 records in {stream_of(on_disk).schedule.plan}; bad samples: 1.",
        "t/val: 40 records.",
    ]
    assert "1.png" in caplog.text
    assert main(["index", "--config-file", str(file), "TASKS.t.PACK.MAX_TOKENS", "4"]) == 2
    printed = capsys.readouterr()
    assert " 0.0% full; bad samples: 40." in printed.out and "a run would stop" in printed.err


def test_a_wrong_root_is_named_before_anything_is_measured(on_disk, tmp_path, private_cache):
    on_disk.TASKS.t.TRAIN.IMAGE_ROOT = str(tmp_path / "model")
    with pytest.raises(DataError, match="none of the 8 images"):
        stream_of(on_disk)
    assert not list(private_cache.rglob("lengths*"))


def test_a_processors_fingerprint_is_not_changed_by_using_it(tiny):
    processor = HuggingFaceProcessor(tiny("llava"))
    before = processor.fingerprint()
    processor.text("a cat and a dog", 3)
    processor(text="a cat", truncation=True, max_length=1)
    assert processor.count("a cat and a dog") > 3
    processor(text="a cat", truncation=True, max_length=1)
    assert processor.fingerprint() == before


def test_llavas_mixture_fills_its_rows(tmp_path, real_data):
    pictures = sorted(map(str, (real_data / "coco-mini").rglob("*.jpg")))
    rows = map(json.loads, (real_data / "llava-mix1k/llava_v1_5_mix1k.jsonl").read_text().splitlines())
    rows = [row | {"id": n, "image": pictures[n % len(pictures)]} for n, row in enumerate(rows)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    cfg = config(tmp_path, real_data / "vlm-configs/qwen2.5-vl", conversations(1), tokens=4096, images=32)
    cfg.TASKS.t.TRAIN = {"NAME": "Conversations", "ANNOTATIONS": str(tmp_path / "a.json")}
    assert stream_of(cfg).schedule.plan.fill >= 0.98
