"""`preview`, `replay` and `bench` on tasks that pack, or that sort by length."""

import shutil
import time

import pytest
import torch
from transformers import AutoConfig

from tests.inspection.chat_project import conversations, images, row, write_config
from tests.inspection.check.project import load
from tests.inspection.test_conversation_pages import answer, tokens_of, turns_of, user
from tests.inspection.test_pages import HOSTILE, SHOWN
from tests.processing.chats import MIXED, config, exchange, first_batch, record
from uniloader import MODELS, build_train_loader
from uniloader.cli import main
from uniloader.inspection.bench import measure, report
from uniloader.inspection.preview import preview_page

# The kind of each token of a row, from where the browser has drawn its bands.
READ_BANDS = """(bar, tokens) => {
    const whole = bar.getBoundingClientRect(), kinds = Array(tokens).fill(null);
    for (const band of bar.querySelectorAll('rect:not(.room)')) {
        const box = band.getBoundingClientRect();
        const at = x => Math.round((x - whole.left) / whole.width * tokens);
        kinds.fill(band.getAttribute('class'), at(box.left), at(box.right));
    }
    return kinds }"""
PER_TOKEN = 0.0005


@MODELS.register()
class PerTokenModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.widths = type(self).widths = []

    def forward(self, task, batch):
        self.widths.append(batch["inputs"]["input_ids"].shape[1])
        time.sleep(PER_TOKEN * self.widths[-1])
        return {"loss": self.weight.sum()}


@pytest.fixture
def previewed(tmp_path, visit):
    def previewed(cfg, **options):
        (tmp_path / "page.html").write_text(preview_page(cfg, "config", **options), encoding="utf-8")
        return visit(tmp_path / "page.html")

    return previewed


def batches_of(cfg, count):
    with build_train_loader(cfg) as loader:
        return [next(loader)[1] for _ in range(count)]


@pytest.mark.parametrize("name", ["qwen_vl", "smolvlm"])
def test_bars_and_cards_show_the_tokens_of_the_rows(tmp_path, tiny, previewed, name):
    cfg = config(tmp_path, tiny(name), MIXED + MIXED[:3], task={"PACK": {"MAX_TOKENS": 256}, "BATCH_SIZE": 2})
    (batch,), page = batches_of(cfg, 1), previewed(cfg)
    inputs, image = batch["inputs"], AutoConfig.from_pretrained(tiny(name)).image_token_id
    assert len(batch["keys"]) > 2
    for number, bar in enumerate(page.locator(".row > svg").all()):
        used = int(batch["lengths"][batch["rows"] == number].sum())
        pairs = zip(inputs["input_ids"][number, :used], inputs["labels"][number], strict=False)
        kinds = ["image" if token == image else "other" if label < 0 else "trained" for token, label in pairs]
        kinds += ["padding"] * (inputs["input_ids"].shape[1] - used)
        assert bar.evaluate(READ_BANDS, 256) == kinds + [None] * (256 - len(kinds))
    assert (number, page.locator(".row rect.padding").count()) == (1, 1)
    named = [f"{key}: {length} tokens" for key, length in zip(batch["keys"], batch["lengths"], strict=True)]
    assert page.locator(".row title").all_text_contents() == named
    cfg.TASKS.t.TEST_BATCH_SIZE = 8
    alone = first_batch(cfg)["inputs"]
    for key, card in zip(map(int, batch["keys"]), page.locator("article").all(), strict=True):
        ids, trained = alone["input_ids"][key][alone["attention_mask"][key] > 0], alone["labels"][key] >= 0
        assert tokens_of(card) == ids.tolist()
        assert card.locator(".counts").text_content() == f"{len(ids)} tokens, {trained.sum()} trained"
        assert card.locator(".turn .medium").count() == [0, 1, 3, 0][key % 4]


def test_a_key_stays_text_and_a_cut_names_the_row(tmp_path, tiny, previewed):
    records = [record(exchange("a", "cat", "the", "dog" + " cat" * 40), images=[], key=HOSTILE)]
    page = previewed(config(tmp_path, tiny("llama"), records, task={"PACK": {"MAX_TOKENS": 32}}))
    assert page.locator(".row td").first.text_content() == SHOWN
    assert page.locator(".row title").text_content() == f"{SHOWN}: 13 tokens"
    assert turns_of(page.locator("article")) == [user("a"), answer("cat")]
    assert page.locator("article .notice").text_content().startswith("Cut here by PACK.MAX_TOKENS, at 13 of")
    assert "packed into 1 rows of 32 tokens, 40.6% full" in page.locator("h2").text_content()


def project(root, model, **task):
    rows = [row("a", "a" + " cat" * n, id=f"r{n}", images=images(root, n)) for n in range(8)]
    task = {"TYPE": "Chat", "TRAIN": conversations(root, "train", rows), **task}
    return write_config(root, model, {"t": task}, SOLVER={"MAX_ITER": 2}, CACHE_DIR=str(root / "cache"))


def replay(root, *arguments):
    return main(["replay", "--run", str(root / "output"), *map(str, arguments)])


def test_replay_places_each_sample_in_its_row_and_leaves_out_what_failed_then(tmp_path, tiny, visit, capsys):
    file = project(tmp_path, tiny("llava"), PACK={"MAX_TOKENS": 128})
    (tmp_path / "3.png").write_bytes(b"no image")
    seen = batches_of(load(file), 2)[1]
    (tmp_path / "output/bad_samples.jsonl").unlink()
    assert not main(["train", "--config-file", str(file)])
    images(tmp_path, 3)
    capsys.readouterr()
    assert not replay(tmp_path, "--step", 1, "--output", tmp_path / "step.pt")
    assert "7 samples in 2 row(s) on 1 of 1 rank(s). They match" in capsys.readouterr().out
    (saved,) = torch.load(tmp_path / "step.pt", weights_only=True)["ranks"][0]
    torch.testing.assert_close(saved["batch"]["inputs"], seen["inputs"])
    assert [fault["key"] for fault in saved["faults"]] == ["r3"]
    assert [sample["row"] for sample in saved["samples"]] == seen["rows"].tolist()
    for sample, length in zip(saved["samples"], seen["lengths"], strict=True):
        assert seen["inputs"]["position_ids"][sample["row"], slice(*sample["span"])].tolist() == [
            *range(length)
        ]
        assert not sample["is_substitute"]
    assert not replay(tmp_path, "--step", 1)
    page = visit(tmp_path / "output/replay_1.html")
    assert page.locator(".row td:first-child").all_text_contents() == seen["keys"]
    last = saved["samples"][-1]
    place = f"row 1, from token {last['span'][0]}"
    assert page.locator("article > details > summary").last.text_content().endswith(place)


def test_replay_of_sorted_batches_measures_again_and_says_that_lengths_decide(tmp_path, tiny, capsys):
    file = project(tmp_path, tiny("qwen_vl"), SAMPLER="LengthGroupSampler")
    assert not main(["train", "--config-file", str(file)])
    shutil.rmtree(tmp_path / "cache")
    assert not replay(tmp_path, "--step", 1, "--output", tmp_path / "step.pt", "DATALOADER.NUM_WORKERS", 1)
    (saved,) = torch.load(tmp_path / "step.pt", weights_only=True)["ranks"][0]
    assert [sample.keys() & {"row", "span"} for sample in saved["samples"]] == [set(), set()]
    assert replay(tmp_path, "--step", 1, "TASKS.t.TYPE={NAME: Chat, MAX_LENGTH: 19}") == 2
    assert "the order follows from the length of every record" in capsys.readouterr().err


def test_bench_counts_the_samples_in_the_rows(tmp_path, tiny):
    task = {"PACK": {"MAX_TOKENS": 39}, "BATCH_SIZE": 1, "TEST": {}}
    measurement = measure(config(tmp_path, tiny("llama"), [exchange("a", "cat")] * 5, task=task), seconds=0)
    (times,) = measurement.tasks
    assert times.samples == 2.5 and times.model > 0  # a row of three, and one of two
    assert ["Samples", "per", "batch", "2.5"] in map(str.split, report(measurement).splitlines())


def test_bench_times_the_model_on_short_and_long_batches(tmp_path, tiny):
    chats = [exchange("a", "a" + " cat" * 20 * n) for n in range(8)]
    task = {"SAMPLER": "LengthGroupSampler", "BATCH_SIZE": 1, "TEST": {}}
    cfg = config(tmp_path, tiny("llama"), chats, task=task, PROCESSOR={"PATH": str(tiny("llama"))})
    cfg.merge_from_list(["MODEL", "{NAME: PerTokenModel}"])
    (times,) = measure(cfg, seconds=0).tasks
    assert set(PerTokenModel.widths) == {12 + 20 * n for n in range(8)}
    assert times.samples == 1 and times.model >= PER_TOKEN * (12 + 20 * 3.5)
