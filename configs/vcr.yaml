# Visual Commonsense Reasoning: one model chooses answers and rationales.
# DATA_ROOT holds vcr/, with train.jsonl, val.jsonl, test.jsonl and vcr1images/.
OUTPUT_DIR: output/vcr
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: google-bert/bert-base-uncased}
MODEL: {NAME: MultiTaskModel, BACKBONE: resnet50_gn.a1h_in1k, TEXT_ENCODER: google-bert/bert-base-uncased}
SOLVER:
  EPOCHS: {vcr: 10}
  BASE_LR: 1e-4
  LR_FACTORS: {image_encoder: 0.1, text_encoders: 0.2}
  WARMUP_ITERS: 1000
  CLIP_GRAD_NORM: 1.0
  CHECKPOINT_PERIOD: 2000

DATASETS:
  vcr_train: {NAME: Vcr, ANNOTATIONS: vcr/train.jsonl, IMAGE_ROOT: vcr/vcr1images}
  vcr_val: {NAME: Vcr, ANNOTATIONS: vcr/val.jsonl, IMAGE_ROOT: vcr/vcr1images}
  vcr_test: {NAME: Vcr, ANNOTATIONS: vcr/test.jsonl, IMAGE_ROOT: vcr/vcr1images}

TASK_DEFAULTS:
  BATCH_SIZE: 16   # over all ranks; each record makes eight texts
  TRANSFORMS:   # film stills are all wide, so they need no aspect grouping
    - {NAME: Resize, SIZE: [384, 768]}
    - RandomFlip   # leaves alone the questions that say left or right
    - Normalize

TASKS:
  vcr:
    TYPE: {NAME: MultipleChoice, MAX_LENGTH: 128}
    HEAD: {LAYERS: 2}
    TRAIN: vcr_train
    TEST: {val: vcr_val, test: vcr_test}   # test has no labels: its predictions are only written
