"""Train with Accelerate, alone or under torchrun. Run it again to resume."""

import shutil
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed
from common import checkpoint_is_due, read_config, total_loss

from uniloader import build_train_loader
from uniloader.modeling import build_model


def save(accelerator: Accelerator, folder: Path, step: int) -> None:
    """Every rank writes a part, so the checkpoint gets its name only when all have finished."""
    partial = folder / f"partial_{step}"
    accelerator.save_state(str(partial), safe_serialization=False)  # safetensors would drop tied weights
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        older = list(folder.glob("step_*"))
        partial.rename(folder / f"step_{step:09d}")
        for checkpoint in older:
            shutil.rmtree(checkpoint)


def main() -> None:
    cfg = read_config(__doc__)
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),  # otherwise CPU ranks form no process group
        gradient_accumulation_steps=cfg.DATALOADER.ACCUM_STEPS,
        # Each step leaves the other tasks' heads unused.
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    set_seed(cfg.SEED, device_specific=True)
    model = build_model(cfg)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR))
    folder = Path(cfg.OUTPUT_DIR, "accelerate")

    # The loader is not prepared: it already yields this rank's slice of each batch, on the device.
    with build_train_loader(cfg, device=accelerator.device) as loader:
        accelerator.register_for_checkpointing(loader)
        if latest := max(folder.glob("step_*"), default=None):
            accelerator.load_state(str(latest))

        while (step := loader.step) < cfg.SOLVER.MAX_ITER:
            task, batch = next(loader)
            with accelerator.accumulate(model):
                loss = total_loss(model(task, batch))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()

            if accelerator.sync_gradients and checkpoint_is_due(cfg, loader.step):
                save(accelerator, folder, loader.step)
                accelerator.print(f"step {step}: {task} loss {loss.item():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
