# Captioning, retrieval, masked words and scene graphs in one stream, on a sliver of real data. The model is
# tiny and untrained, so nothing is downloaded: this shows the parts working together, not good scores.
# DATA_ROOT holds coco-mini/, wikitext-2/valid.txt, vg-scene-graphs/ and bert-vocab/vocab.txt.
IMPORTS: [ten_graphs.py]
OUTPUT_DIR: output/four_tasks_mini
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: bert-vocab}
DATALOADER: {NUM_WORKERS: 1}
SOLVER: {MAX_ITER: 128, BASE_LR: 2e-3, WARMUP_ITERS: 10, CLIP_GRAD_NORM: 1.0, CHECKPOINT_PERIOD: 0}

DATASETS:
  coco_train:
    NAME: CocoCaptions
    ANNOTATIONS: coco-mini/annotations/captions_train2017.json
    IMAGE_ROOT: coco-mini/train2017
  coco_val:
    NAME: CocoCaptions
    ANNOTATIONS: coco-mini/annotations/captions_val2017.json
    IMAGE_ROOT: coco-mini/val2017
  wikitext: {NAME: TextCorpus, FILES: wikitext-2/valid.txt}
  ten_graphs: {NAME: TenGraphs, FOLDER: vg-scene-graphs}

TASK_DEFAULTS:
  BATCH_SIZE: 16   # over all ranks
  TRANSFORMS:
    - {NAME: ResizeShortestEdge, SIZE: 96}
    - {NAME: RandomCrop, SIZE: 96}
    - RandomFlip
    - Normalize

TASKS:
  caption: {TYPE: Caption, TRAIN: coco_train, TEST: {val: coco_val}}
  retrieval: {TYPE: Retrieval, TRAIN: coco_train, TEST: {val: coco_val}}
  mlm:   # there is one file of text, so it is scored on the held-out captions
    TYPE: {NAME: MaskedLM, USE_IMAGE: false}
    TRAIN: wikitext
    TEST: {val: coco_val}
  scene_graph:   # scored on the images that it trains on: a check of fitting, not of generalisation
    TYPE: {NAME: SceneGraph, MODE: PredCls}
    TRAIN: ten_graphs
    TEST: {fit: ten_graphs}
    BATCH_SIZE: 8
    TRANSFORMS: [{NAME: ResizeShortestEdge, SIZE: 96, MAX_SIZE: 160}, RandomFlip, Normalize]
