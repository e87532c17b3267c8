# Scene graphs on GQA, with all the labels of its training split. A flip swaps "to the left of" and
# "to the right of". DATA_ROOT holds gqa/, with train_sceneGraphs.json, val_sceneGraphs.json and images/.
OUTPUT_DIR: output/gqa
MODEL: {NAME: MultiTaskModel, BACKBONE: resnet50_gn.a1h_in1k, BACKBONE_OPTIONS: {output_stride: 16}}
SOLVER: {MAX_ITER: 40000, BASE_LR: 1e-4, WARMUP_ITERS: 500, CLIP_GRAD_NORM: 5.0, CHECKPOINT_PERIOD: 2000}

DATASETS:
  gqa_train: {NAME: GqaSceneGraphs, ANNOTATIONS: gqa/train_sceneGraphs.json, IMAGE_ROOT: gqa/images}
  gqa_val: {NAME: GqaSceneGraphs, ANNOTATIONS: gqa/val_sceneGraphs.json, IMAGE_ROOT: gqa/images}

TASK_DEFAULTS:
  BATCH_SIZE: 8   # over all ranks
  SAMPLER: AspectGroupSampler
  TRANSFORMS:
    - {NAME: ResizeShortestEdge, SIZE: 600, MAX_SIZE: 1000}
    - RandomFlip
    - Normalize

TASKS:
  graphs:
    TYPE: {NAME: SceneGraph, MODE: PredCls}
    HEAD: {DIM: 512}
    TRAIN: gqa_train
    TEST: {val: gqa_val}
