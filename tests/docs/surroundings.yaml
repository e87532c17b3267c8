# What a YAML block is merged over, unless it is a whole config. Tasks that it does not mention are dropped.
DATA_ROOT: datasets
OUTPUT_DIR: output/fragment
TOKENIZER: {PATH: output/demo/data/tokenizer}
DATALOADER: {NUM_WORKERS: 0}
DATASETS:
  coco: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_train2017.json, IMAGE_ROOT: coco/train2017}
  coco_val: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_val2017.json, IMAGE_ROOT: coco/val2017}
  mine: {NAME: TableCaptions, ANNOTATIONS: photos/captions.csv}
TASK_DEFAULTS: {BATCH_SIZE: 1}
TASKS:
  caption: {TYPE: Caption, TRAIN: coco, TEST: {val: coco_val}}
  retrieval: {TYPE: Retrieval, TRAIN: coco}
