import json
import logging

from PIL import Image

from uniloader import get_cfg
from uniloader.engine import DefaultPredictor, DefaultTrainer


def test_a_run_scores_by_type_and_writes_a_test_set(tiny, tmp_path, caplog):
    Image.new("RGB", (32, 32), "red").save(tmp_path / "COCO_val2014_000000000007.jpg")
    questions = [{"question_id": n, "image_id": 7, "question": "Is it red?"} for n in (70, 71, 72)]
    annotations = [{"question_id": n, "answer_type": "yes/no", "answers": ["yes"] * 10} for n in (70, 71, 72)]
    (tmp_path / "q.json").write_text(json.dumps({"questions": questions}))
    (tmp_path / "a.json").write_text(json.dumps({"annotations": annotations}))
    test = {"NAME": "VqaQuestions", "QUESTIONS": "q.json"}
    val = test | {"ANNOTATIONS": "a.json"}
    task = {"TYPE": {"NAME": "Vqa", "GENERATE": {"max_new_tokens": 2}}, "EVALUATOR": {"PROTOCOL": "exact"}}
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(tmp_path),
            "OUTPUT_DIR": str(tmp_path / "run"),
            "MODEL": {"NAME": "HuggingFaceModel", "PATH": str(tiny("llava"))},
            "TASKS": {"vqa": task | {"TRAIN": val, "TEST": {"val": val, "test": test}, "BATCH_SIZE": 2}},
            "DATALOADER": {"NUM_WORKERS": 1},
            "SOLVER": {"MAX_ITER": 1},
            "TEST": {"BEST_METRIC": "vqa/val/accuracy_yes_no"},
        }
    )
    trainer = DefaultTrainer(cfg)
    trainer.train()
    assert trainer.results == {"vqa": {"val": {"accuracy": 0, "accuracy_yes_no": 0}, "test": {}}}
    assert json.loads((tmp_path / "run/best.json").read_text())["metric"] == "vqa/val/accuracy_yes_no"
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
    predictor = DefaultPredictor(cfg, trainer.model)
    result = predictor("vqa", tmp_path / "COCO_val2014_000000000007.jpg", "Is it red?")
    written = json.loads((tmp_path / "run/predictions/vqa/test/vqa_answers.json").read_text())
    assert written == [{"question_id": n, "answer": result["answer"]} for n in (70, 71, 72)]
