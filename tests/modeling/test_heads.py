import math
from dataclasses import replace

import pytest
import torch

from uniloader import DataError, Metadata, build_test_loader
from uniloader.loader.run_setup import RunSetup
from uniloader.modeling import build_model
from uniloader.modeling.heads.caption import CaptionHead
from uniloader.modeling.heads.scene_graph import SceneGraphHead


def batches(cfg, task):
    return list(build_test_loader(cfg, task, "val"))


@pytest.mark.parametrize("prefix", [[], [2]])
def test_captions_are_learnt_and_written_with_or_without_a_start_token(make_cfg, make_model, prefix):
    head = make_model("caption").head("caption")
    tokenizer = head.tokenizer
    tokenizer.prefix_ids = prefix
    head = CaptionHead(head.encoders, tokenizer, dim=32, layers=1)
    texts = ["red circle above a cross", "blue square"]
    task = RunSetup(make_cfg("caption")).task("caption").task
    task.text.tokenizer = tokenizer
    rows = [task.text.encode(text) for text in texts]
    batch = task.text.collate(rows, [[-100] * len(prefix) + row[len(prefix) :] for row in rows])
    batch["images"] = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 16, 16)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        loss, count = head(batch)["loss_caption"]
        loss.backward()
        optimizer.step()
    assert count == 6 + 3
    for head.beam_size in (1, 3):
        assert head.eval().predict(batch)["captions"] == texts


@torch.no_grad()
def test_an_untrained_decoder_does_not_favour_the_word_that_it_has_just_read(make_model):
    """Its word vectors are also its classifier. If they favoured themselves, it would long write "a a a"."""
    head = make_model("caption").head("caption")
    ids = torch.randint(head.tokenizer.vocab_size, (64, 12))
    memory = head.decoder.memory(head.encoders.images({"images": torch.randn(64, 3, 16, 16)}))

    def lead_of_that_word():
        logits = head.words(head._decode(ids, *memory)[:, 1:])
        return (logits.gather(2, ids[..., None]).mean() - logits.mean()) / logits.std()

    assert abs(lead_of_that_word()) < 0.5
    head.decoder.norm.reset_parameters()
    assert lead_of_that_word() > 3


def test_captions_are_written_on_from_the_prompt_of_training(make_cfg):
    kind = {"NAME": "Caption", "TEMPLATE": {"PROMPT": "a red circle"}}
    cfg = make_cfg("caption", TASKS={"caption": {"TYPE": kind}})
    head, batch = build_model(cfg).head("caption").eval(), batches(cfg, "caption")[0]
    decode, seen = head._decode, []
    head._decode = lambda ids, *memory: seen.append(ids) or decode(ids, *memory)
    head.max_tokens = 1
    head.predict(batch)
    assert seen[0].tolist() == batch["input_ids"][:, :6].tolist()
    assert (batch["labels"][0] != -100).tolist().index(True) == 6


@torch.no_grad()
def test_captions_heed_the_tasks_generate(make_model):
    def write(own=None, **generate):
        kind = {"NAME": "Caption", "GENERATE": generate}
        head = make_model("caption", TASKS={"caption": {"TYPE": kind, "HEAD": own or {}}}).head("caption")
        red, circle, end = head.tokenizer.tokenize("red circle")[0] + head.tokenizer.suffix_ids
        head.words.weight.zero_()
        head.words.bias.fill_(-20)[[red, end, circle]] = torch.tensor([0.5, 0.3, 0.2]).log()
        return head.eval().predict({"images": torch.zeros(1, 3, 16, 16)})["captions"][0]

    assert write({"MAX_TOKENS": 5}, MAX_NEW_TOKENS=3, DO_SAMPLE=False, TOP_K=None) == "red red red"
    assert write(NO_REPEAT_NGRAM_SIZE=2) == "red red"
    assert write(NO_REPEAT_NGRAM_SIZE=1, MIN_NEW_TOKENS=2) == "red circle"
    assert write(MAX_NEW_TOKENS=2, NUM_BEAMS=3) == "red red"
    assert write(MAX_NEW_TOKENS=2, NUM_BEAMS=3, LENGTH_PENALTY=0) == ""  # 0.3 against 0.25


def test_samples_of_one_image_are_no_negatives(make_model):
    model = make_model("retrieval")
    ids = torch.full((4, 3), 6)
    batch = {"images": torch.ones(4, 3, 16, 16), "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # All four pairs are alike, so a row's loss is the logarithm of its number of candidates.
    for groups, candidates in [([1, 2, 3, 4], 4**4), ([1, 1, 1, 2], 2**3 * 4), ([1, 1, 1, 1], 1)]:
        loss, count = model("retrieval", {**batch, "group_ids": torch.tensor(groups)})["loss_retrieval"]
        assert (loss.item(), count) == (pytest.approx(math.log(candidates), abs=1e-4), 4)


@pytest.mark.parametrize("data", ["text_test", "shapes_test"])
def test_masked_predictions_agree_with_the_loss(make_cfg, data):
    cfg = make_cfg("mlm", TASKS={"mlm": {"TEST": {"val": data}}})
    model, (batch,) = build_model(cfg), batches(cfg, "mlm")
    loss, count = model("mlm", batch)["loss_mlm"]
    losses = model.predict("mlm", batch)["losses"]
    assert torch.equal(losses > 0, batch["labels"] != -100) and count == (losses > 0).sum() > 0
    torch.testing.assert_close(losses.sum(), loss)
    loss.backward()
    assert (model.image_encoder.backbone.conv1.weight.grad is not None) == (data == "shapes_test")


@pytest.mark.parametrize(
    ("task", "objects"), [("caption", 0), ("mlm", 0), ("scene_graph", 0), ("scene_graph", 1)]
)
def test_nothing_to_learn_is_a_zero_with_a_graph(make_cfg, task, objects):
    cfg = make_cfg(task)
    model, (batch,) = build_model(cfg), batches(cfg, task)
    if task == "scene_graph":
        batch["targets"] = [
            {"boxes": t["boxes"][:objects], "labels": t["labels"][:objects], "relations": t["relations"][:0]}
            for t in batch["targets"]
        ]
        assert [len(graph["pairs"]) for graph in model.predict(task, batch)["graphs"]] == [0] * 4
    else:
        batch["labels"][:] = -100
    ((loss, count),) = model(task, batch).values()
    loss.backward()
    gradients = [weights.grad for weights in model.parameters() if weights.grad is not None]
    assert loss == count == 0 and gradients and not any(gradient.any() for gradient in gradients)


@torch.no_grad()
def test_predictions_do_not_depend_on_the_batch(make_cfg):
    sizes = [{"NAME": "Resize", "SIZE": [40, 56]}]
    cfg = make_cfg(TASK_DEFAULTS={"TRANSFORMS": sizes}, TASKS={"caption": {"HEAD": {"MAX_TOKENS": 4}}})
    model = build_model(cfg).eval()

    def outputs(batch_size, task, name):
        cfg.TASK_DEFAULTS.TEST_BATCH_SIZE = batch_size
        return [row for batch in batches(cfg, task) for row in model.predict(task, batch)[name]]

    assert outputs(1, "caption", "captions") == outputs(4, "caption", "captions")
    for task, name in [
        ("retrieval", "image_embeddings"),
        ("retrieval", "text_embeddings"),
        ("scene_graph", "graphs"),
    ]:
        torch.testing.assert_close(outputs(1, task, name), outputs(4, task, name))


def test_scene_graphs_are_learnt_from_boxes_alone(make_cfg):
    cfg = make_cfg("scene_graph")
    model, (batch,) = build_model(cfg), batches(cfg, "scene_graph")
    del batch["images"]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model("scene_graph", batch)["loss_predicate"][0].backward()
        optimizer.step()
    for graph, target in zip(model.predict("scene_graph", batch)["graphs"], batch["targets"], strict=True):
        assert torch.equal(
            graph["predicate_scores"].argmax(1), target["predicate_matrix"][(*graph["pairs"].T,)]
        )
    batch["targets"][2]["labels"][0] = 9
    with pytest.raises(DataError, match=f"sample {batch['keys'][2]} has the class id 9"):
        model("scene_graph", batch)


def test_without_metadata_the_records_give_the_numbers_of_ids(make_cfg, make_model):
    record = RunSetup(make_cfg()).task("scene_graph").dataset[0]
    records = [
        replace(record, labels=[1, 7], relations=[[0, 1, 3]]),
        replace(record, labels=[], relations=[]),
    ]
    head = SceneGraphHead(make_model("scene_graph").head("scene_graph").encoders, records, Metadata())
    assert (head.num_classes, head.num_predicates) == (8, 4)
