"""Train with Lightning, alone or under torchrun. Run it again to resume."""

import os
from pathlib import Path
from typing import Any

import lightning
import torch
from common import checkpoint_is_due, read_config, total_loss

from uniloader import CfgNode, MetaLoader, build_train_loader
from uniloader.modeling import build_model


class OneEpoch:
    """The whole run as one epoch. Lightning saves and restores its state.

    Without a length, Lightning would read one batch ahead, and every resume would lose that batch.
    """

    def __init__(self, loader: MetaLoader, steps: int) -> None:
        self.loader, self.steps = loader, steps

    def __len__(self) -> int:
        return self.steps * self.loader.accum_steps

    def __iter__(self) -> MetaLoader:
        return self.loader

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state)


class MultiTaskModule(lightning.LightningModule):
    def __init__(self, cfg: CfgNode, checkpoint: Path) -> None:
        super().__init__()
        self.cfg, self.checkpoint = cfg, checkpoint
        self.model = build_model(cfg)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.cfg.SOLVER.BASE_LR)

    def train_dataloader(self) -> OneEpoch:
        # Only now does the process group exist. Lightning adds no sampler, as this is no DataLoader.
        self.loader = build_train_loader(self.cfg, device=self.device)
        return OneEpoch(self.loader, self.cfg.SOLVER.MAX_ITER)

    def training_step(self, item: tuple[str, dict[str, Any]], index: int) -> torch.Tensor:
        task, batch = item
        if index % self.loader.accum_steps == 0:  # so that dropout repeats after a resume
            torch.manual_seed(hash((self.cfg.SEED, self.global_step, self.global_rank)))
        loss = total_loss(self.model(task, batch))
        self.log(f"{task}/loss", loss, prog_bar=True, batch_size=len(batch["keys"]))
        return loss

    def on_train_batch_end(self, outputs: Any, item: Any, index: int) -> None:
        # Not ModelCheckpoint: after a resume it saves in mid-step, without the gradients gathered so far.
        if (index + 1) % self.loader.accum_steps == 0 and checkpoint_is_due(self.cfg, self.global_step):
            self.trainer.save_checkpoint(self.checkpoint, weights_only=False)

    def teardown(self, stage: str) -> None:
        self.loader.close()


def main() -> None:
    cfg = read_config(__doc__)
    checkpoint = Path(cfg.OUTPUT_DIR, "lightning.ckpt")
    ranks, ranks_per_node = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    trainer = lightning.Trainer(
        devices=ranks_per_node,
        num_nodes=ranks // ranks_per_node,
        # Each step leaves the other tasks' heads unused.
        strategy="ddp_find_unused_parameters_true" if ranks > 1 else "auto",
        max_steps=cfg.SOLVER.MAX_ITER,
        accumulate_grad_batches=cfg.DATALOADER.ACCUM_STEPS,
        enable_checkpointing=False,
        default_root_dir=cfg.OUTPUT_DIR,
    )
    torch.manual_seed(cfg.SEED)
    trainer.fit(MultiTaskModule(cfg, checkpoint), ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
