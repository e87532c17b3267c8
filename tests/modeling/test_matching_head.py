import torch
from PIL import Image

from tests.tasks.text_data import config, train_batches
from uniloader import build_test_loader
from uniloader.evaluation import inference_on_dataset
from uniloader.evaluation.accuracy import AccuracyEvaluator
from uniloader.modeling import build_model


def test_it_learns_which_word_goes_with_which_colour(tmp_path):
    task = {"TYPE": {"NAME": "Matching", "MAX_LENGTH": 3}, "BATCH_SIZE": 8}
    cfg = config(tmp_path, task, [(i, ["dog" if i % 2 else "cat"]) for i in range(8)])
    for i in range(8):
        Image.new("RGB", (16, 16), "red" if i % 2 else "blue").save(tmp_path / f"{i}.png")
    torch.manual_seed(0)
    model = build_model(cfg)
    optimizer = torch.optim.Adam(model.head("t").parameters(), lr=1e-3)
    for batch in train_batches(cfg, 60):
        total, count = model("t", batch)["loss_matching"]
        model.zero_grad()
        (total / count).backward()
        optimizer.step()
    assert inference_on_dataset(model, build_test_loader(cfg, "t", "val"), AccuracyEvaluator()) == {
        "accuracy": 100
    }
