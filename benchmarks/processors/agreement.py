"""How closely the fast paths follow the real processors, on all of coco-mini and images-pillow.

Each picture goes through a loader for evaluation and one for training, and through the processor itself.
"""

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image

from uniloader import DataError, Record, build_test_loader, build_train_loader
from uniloader.io.images.decoding import open_image
from uniloader.loader.run_setup import RunSetup

sys.path += [str(Path(__file__).parents[1] / "packing")]
from mixture import SMOLVLM, TASK, chat_config, parser_with_data, verdict

SIGLIP, CAPTION = "google/siglip-base-patch16-224", "a photo of two dogs"
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
MESSAGES = [QUESTION, {"role": "assistant", "content": [{"type": "text", "text": CAPTION}]}]


def processors(data: Path, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's name and `PROCESSOR`. Those whose files are not all at hand get Qwen2.5-VL's tokenizer."""

    def saved(name: str, processor: Any) -> tuple[str, dict[str, Any]]:
        processor.save_pretrained(folder / name)
        return name, {"PATH": str(folder / name)}

    files, llava = data / "vlm-configs/qwen2.5-vl", data / "vlm-configs/llava-1.5-7b"
    qwen = hf.AutoProcessor.from_pretrained(files)
    yield "SigLIP", {"PATH": SIGLIP}
    yield saved("CLIP", hf.CLIPProcessor(hf.CLIPImageProcessor(), qwen.tokenizer))
    tokenizer = hf.AutoTokenizer.from_pretrained(files, extra_special_tokens={"image_token": "<image>"})
    options = json.loads((llava / "processor_config.json").read_text())
    options["chat_template"] = qwen.chat_template.replace("<|image_pad|>", "<image>")
    yield saved(
        "LLaVA-1.5", hf.LlavaProcessor(hf.CLIPImageProcessor.from_pretrained(llava), tokenizer, **options)
    )
    yield "SmolVLM", {"PATH": SMOLVLM}
    yield "SmolVLM, no splitting", {"PATH": SMOLVLM, "OPTIONS": {"do_image_splitting": False}}
    parts = hf.Qwen2VLImageProcessor(max_pixels=256 * 28 * 28), qwen.tokenizer, hf.Qwen2VLVideoProcessor()
    yield saved("Qwen2-VL, 256 tokens", hf.Qwen2VLProcessor(*parts, chat_template=qwen.chat_template))
    yield "Qwen2.5-VL", {"PATH": str(files)}
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    parts = images, qwen.tokenizer, hf.Qwen3VLVideoProcessor()
    yield saved("Qwen3-VL", hf.Qwen3VLProcessor(*parts, chat_template=qwen.chat_template))


def upright(file: Path) -> Image.Image | None:
    try:
        return Image.fromarray(open_image(file).decode()[0])
    except DataError:  # two are damaged on purpose
        return None


def differences(found: dict[str, Any], expected: dict[str, Any], own: Any) -> tuple[bool, float, float]:
    """Whether all but the pixels are equal; the pixels' PSNR; and their largest error, of 255."""
    forms = [{name: (side[name].shape, side[name].dtype) for name in expected} for side in (found, expected)]
    if forms[0] != forms[1] or found.keys() - {*expected, "labels", "return_loss"}:
        return False, 0.0, math.inf
    is_equal = all(torch.equal(found[name], expected[name]) for name in expected if name != "pixel_values")
    errors = (found["pixel_values"] - expected["pixel_values"]).mul_(max(own.image_std) / own.rescale_factor)
    return is_equal, float(20 * torch.log10(255 / errors.square().mean().sqrt())), float(errors.abs().max())


def compare(spec: dict[str, Any], files: list[Path], folder: Path) -> list[list[tuple[bool, float, float]]]:
    """The `differences` of each picture in evaluation, and in training."""
    own = hf.AutoProcessor.from_pretrained(spec["PATH"], **spec.get("OPTIONS", {}))
    is_chat = hasattr(own, "image_token")
    records = [
        Record(key=n, image=file, captions=[CAPTION], messages=MESSAGES) for n, file in enumerate(files)
    ]
    cfg = chat_config(folder, {}, spec, TYPE="Chat" if is_chat else "Retrieval")
    cfg.TASKS[TASK].update(TRAIN=records, TEST={"all": records}, SAMPLER="SequentialSampler")
    if RunSetup(cfg).task(TASK).fast_path is None:
        raise SystemExit(f"{spec['PATH']} does not take the fast path.")
    text = own.apply_chat_template(MESSAGES) if is_chat else CAPTION
    options = {"padding": "max_length"} if spec["PATH"] == SIGLIP else {}
    results: list[list[Any]] = [[], []]
    with build_test_loader(cfg, TASK, "all") as test, build_train_loader(cfg) as train:
        for file, *batches in zip(files, test, (batch for _, batch in train), strict=False):
            expected = dict(own(images=[upright(file)], text=[text], **options, return_tensors="pt"))
            for result, batch in zip(results, batches, strict=True):
                result.append(differences(batch["inputs"], expected, own.image_processor))
    return results


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every n-th picture")
    args = parser.parse_args()
    others = (file for file in args.data.glob("images-pillow/*.*") if upright(file))
    files = sorted([*args.data.glob("coco-mini/*2017/*.jpg"), *others])[:: args.every]
    print("| Processor | Equal but for pixels | Evaluation: least dB | Largest error | Training: median dB |")
    print("|---|--:|--:|--:|--:|")
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        for name, spec in processors(args.data, Path(folder)):
            test, train = compare(spec, files, Path(folder))
            equal = sum(one[0] and other[0] for one, other in zip(test, train, strict=True))
            least, largest = min(one[1] for one in test), max(one[2] for one in test)
            median = statistics.median(one[1] for one in train)
            print(
                f"| {name} | {equal} of {len(files)} | {least:.1f} | {largest:.2f} | {median:.1f} |",
                flush=True,
            )
            is_met &= (
                equal == len(files) and least >= 45 and median >= 30 and (name != "SigLIP" or largest <= 2)
            )
    return verdict("All equal, 45 dB in evaluation (SigLIP within 2 of 255), and 30 dB in training", is_met)


if __name__ == "__main__":
    sys.exit(main())
