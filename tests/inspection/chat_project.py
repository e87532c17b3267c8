"""Files of conversations, with their pictures and a config."""

import json

import yaml

from tests.inspection.check.project import draw_image


def row(*turns, **fields):
    """In LLaVA's form: the user's and the assistant's texts in alternation."""
    said = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(turns)]
    return {"conversations": said, **fields}


def images(root, *seeds):
    for seed in seeds:
        draw_image(seed).save(root / f"{seed}.png")
    return [f"{seed}.png" for seed in seeds]


def conversations(root, name, rows):
    (root / f"{name}.json").write_text(json.dumps(rows))
    return {"NAME": "Conversations", "ANNOTATIONS": f"{name}.json"}


def questions(root, name, entries):
    numbered = [{"question_id": n, "question": "describe", **entry} for n, entry in enumerate(entries)]
    (root / f"{name}.json").write_text(json.dumps(numbered))
    return {"NAME": "VqaQuestions", "QUESTIONS": f"{name}.json", "IMAGE_ROOT": "."}


def write_config(root, model, tasks, **keys):
    config = {
        "DATA_ROOT": str(root),
        "OUTPUT_DIR": str(root / "output"),
        "MODEL": {"NAME": "HuggingFaceModel", "PATH": str(model)},
        "DATALOADER": {"NUM_WORKERS": 0, "MAX_FAILURE_RATE": 1},
        "TASK_DEFAULTS": {"BATCH_SIZE": 2},
        "TASKS": tasks,
        **keys,
    }
    (root / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return root / "config.yaml"
