IMPORTS: [toy_plugin.py]
MODEL: ToyModel
DATALOADER: {NUM_WORKERS: 1}
SOLVER: {MAX_ITER: 24, BASE_LR: 0.01, CHECKPOINT_PERIOD: 5, WARMUP_ITERS: 3}
TASK_DEFAULTS:
  TYPE: ToyBrightness
  BATCH_SIZE: 12
  TRANSFORMS: [ToyNoise, Normalize]
  TRAIN: ToyColours
TASKS:
  one_loss: {WEIGHT: 2, TEST: {val: {NAME: ToyColours, SIZE: 101}}}
  two_losses: {SAMPLER: ToyBackwards}
  idle: {WEIGHT: 0}
