# What the example configs share: the image path and the optimiser.
DATALOADER: {NUM_WORKERS: 2}
SOLVER: {OPTIMIZER: AdamW, BASE_LR: 1e-4, LR_SCHEDULE: cosine, CLIP_GRAD_NORM: 1.0}
TASK_DEFAULTS:
  BATCH_SIZE: 64   # over all ranks
  TRANSFORMS:
    - {NAME: ResizeShortestEdge, SIZE: 224, INTERPOLATION: bicubic}
    - {NAME: RandomCrop, SIZE: 224}
    - RandomFlip
    - Normalize
