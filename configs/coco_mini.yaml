# Three tasks on a sliver of real data, in minutes on a CPU. It downloads two small pretrained models.
# DATA_ROOT holds coco-mini/ (160 training and 79 held-out COCO images) and wikitext-2/valid.txt.
# Retrieval learns in that time. The caption decoder starts untrained, and needs many more steps to make sense.
_BASE_: base.yaml
OUTPUT_DIR: output/coco_mini
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: google/bert_uncased_L-2_H-128_A-2}
MODEL:
  NAME: MultiTaskModel
  BACKBONE: resnet18.a1_in1k
  FREEZE_BACKBONE: true
  TEXT_ENCODER: google/bert_uncased_L-2_H-128_A-2
DATALOADER: {NUM_WORKERS: 1}
SOLVER:
  MAX_ITER: 150
  BASE_LR: 1e-3
  LR_FACTORS: {text_encoders: 0.2, heads.mlm: 0.2, heads.caption: 6}
  WARMUP_ITERS: 10

DATASETS:
  coco_train:
    NAME: CocoCaptions
    ANNOTATIONS: coco-mini/annotations/captions_train2017.json
    IMAGE_ROOT: coco-mini/train2017
  coco_extra:
    NAME: CocoCaptions
    ANNOTATIONS: coco-mini/annotations/captions_extra.json
    IMAGE_ROOT: coco-mini/val2017
  coco_val:
    NAME: CocoCaptions
    ANNOTATIONS: coco-mini/annotations/captions_val2017.json
    IMAGE_ROOT: coco-mini/val2017
  wikitext: {NAME: TextCorpus, FILES: wikitext-2/valid.txt}

TASK_DEFAULTS: {BATCH_SIZE: 32}
TASKS:
  caption: {TYPE: Caption, WEIGHT: 2, BATCH_SIZE: 16, TRAIN: [coco_train, coco_extra], TEST: {val: coco_val}}
  retrieval: {TYPE: Retrieval, WEIGHT: 2, TRAIN: [coco_train, coco_extra], TEST: {val: coco_val}}
  mlm:   # there is one file of text, so it is scored on the held-out captions
    TYPE: {NAME: MaskedLM, USE_IMAGE: false}
    WEIGHT: 1
    TRAIN: wikitext
    TEST: {val: coco_val}
