import json
import multiprocessing

import pytest
import torch

from tests.evaluation import ranks
from tests.evaluation.batches import batch_of
from uniloader import DataError
from uniloader.evaluation import CaptionEvaluator, inference_on_dataset


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/*")}


def test_scores_and_files_are_identical_on_one_and_three_ranks(tmp_path):
    ranks.evaluate_share(0, 1, tmp_path / "one")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    arguments = (3, tmp_path / "three", tmp_path / "rendezvous")
    processes = [context.Process(target=ranks.run_rank, args=(r, *arguments), daemon=True) for r in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(180)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    alone = files_in(tmp_path / "one")
    assert all(any(json.loads(alone[f"{name}/scores_0.json"]).values()) for name in ranks.NAMES)
    assert files_in(tmp_path / "three") == alone


class Echo(torch.nn.Sequential):
    def predict(self, task_name, batch):
        assert (task_name, self.training, torch.is_grad_enabled()) == ("caption", False, False)
        return [references[0] for references in batch["references"]]


class Loader(list):
    task_name = "caption"


def test_inference_starts_afresh_and_restores_each_modules_mode():
    model, evaluator = Echo(torch.nn.Dropout(), torch.nn.Dropout().eval()), CaptionEvaluator()
    evaluator.process(batch_of([1], references=[["stale"]]), ["wrong"])
    assert (
        inference_on_dataset(model, Loader([batch_of([0], references=[["a dog"]])]), evaluator)["BLEU-1"] == 1
    )
    assert [module.training for module in model.modules()] == [True, True, False]
    with pytest.raises(KeyError):
        inference_on_dataset(model, Loader([batch_of([0])]), evaluator)
    assert [module.training for module in model.modules()] == [True, True, False]


def test_an_empty_test_set_has_no_scores(caplog):
    assert inference_on_dataset(Echo(), Loader(), CaptionEvaluator()) == {}
    assert "no samples" in caplog.text


@pytest.mark.parametrize(
    ("outputs", "message"),
    [({"text": ["a"]}, r"\"captions\", but got the keys \['text'\]"), ([], "0 captions")],
)
def test_wrong_outputs_are_named(outputs, message):
    with pytest.raises(DataError, match=message):
        CaptionEvaluator().process(batch_of([0]), outputs)
