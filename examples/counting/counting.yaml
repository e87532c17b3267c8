# Counts dots. First draw them: python examples/counting/draw.py output/counting/data
IMPORTS: [counting.py]
DATA_ROOT: output/counting/data
OUTPUT_DIR: output/counting
MODEL:
  BACKBONE: resnet10t
  BACKBONE_OPTIONS: {channels: [16, 32, 32, 64], stem_type: "", output_stride: 8}
SOLVER: {MAX_ITER: 150, BASE_LR: 3e-3, WARMUP_ITERS: 10}
TASKS:
  count:
    TYPE: Counting
    HEAD: {DIM: 32}
    BATCH_SIZE: 16
    TRANSFORMS: [RandomFlip, {NAME: ShuffleChannels, PROB: 0.8}, Normalize]
    TRAIN: {NAME: YoloFolder, ROOT: train}
    TEST: {val: {NAME: YoloFolder, ROOT: val}}
