"""Print SmolVLM's answers to VQAv2's questions as JSON, with transformers alone: MODEL QUESTIONS FOLDER."""

import json
import sys
from pathlib import Path

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def answers(path, questions, folder):
    processor = AutoProcessor.from_pretrained(path, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(path, dtype="float32")
    for entry in json.loads(Path(questions).read_text())["questions"]:
        image = Image.open(Path(folder, f"{entry['image_id']:012d}.jpg")).convert("RGB")
        text = f"{entry['question']}\nAnswer in one word or phrase."
        turns = [
            {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}
        ]
        inputs = processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        yield {
            "question_id": entry["question_id"],
            "answer": processor.decode(ids, skip_special_tokens=True).strip(),
        }


if __name__ == "__main__":
    print(json.dumps(list(answers(*sys.argv[1:]))))
