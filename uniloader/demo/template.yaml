# The demo's config. Edit it freely: `uniloader demo` keeps your changes, and writes it anew if you delete it.
DATA_ROOT: $data
OUTPUT_DIR: $output
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: tokenizer}
DATALOADER: {NUM_WORKERS: 1}
MODEL:
  NAME: MultiTaskModel
  BACKBONE: resnet10t   # untrained; for another timm model, also remove the options
  BACKBONE_OPTIONS: {channels: [16, 32, 64, 96], stem_type: "", output_stride: 16, zero_init_last: false}
SOLVER: {MAX_ITER: 832, BASE_LR: 1.5e-3, WARMUP_ITERS: 50, CLIP_GRAD_NORM: 1.0, CHECKPOINT_PERIOD: 0}

DATASETS:
  shapes_train: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_train.json, IMAGE_ROOT: coco/train}
  shapes_test: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_test.json, IMAGE_ROOT: coco/test}
  text_train: {NAME: TextCorpus, FILES: text/train.txt}
  text_test: {NAME: TextCorpus, FILES: text/test.txt}
  graphs:   # its split is train under TRAIN, and test under TEST
    NAME: VisualGenomeH5
    GRAPHS: vg/VG-SGG.h5
    DICTS: vg/VG-SGG-dicts.json
    IMAGE_DATA: vg/image_data.json
    IMAGE_ROOT: vg/images
    VAL_SIZE: 0

TASK_DEFAULTS:
  BATCH_SIZE: $batch_size
  TRANSFORMS:   # no RandomFlip: the captions speak of left and right
    - {NAME: Resize, SIZE: 64}
    - Normalize

TASKS:
  caption: {TYPE: Caption, WEIGHT: 9, TRAIN: shapes_train, TEST: {val: shapes_test}}
  retrieval: {TYPE: Retrieval, WEIGHT: 3, TRAIN: shapes_train, TEST: {val: shapes_test}}
  mlm: {TYPE: MaskedLM, WEIGHT: 3, TRAIN: text_train, TEST: {val: text_test}}
  scene_graph: {TYPE: SceneGraph, WEIGHT: 1, TRAIN: graphs, TEST: {val: graphs}}
