VERSION: 1
IMPORTS:
- <released>/plugins.py
SEED: 7
DATA_ROOT: <data>
CACHE_DIR: <run>/cache
OUTPUT_DIR: <run>
TENSORBOARD: false
TOKENIZER:
  NAME: HuggingFaceTokenizer
  PATH: bert/vocab.txt
DATASETS:
  scenes:
    NAME: PinScenes
    ENCODING: PNG
  few_scenes:
    NAME: PinScenes
    SIZE: 3
  questions:
    NAME: PinQuestions
    ENCODING: PNG
  few_questions:
    NAME: PinQuestions
    SIZE: 3
    ENCODING: PNG
  coco:
    NAME: CocoCaptions
    ANNOTATIONS: coco.json
    IMAGE_ROOT: pictures
  few:
    NAME: Subset
    DATASET: coco
    COUNT: 3
    PREFIX: true
  damaged:
    NAME: JsonLinesCaptions
    ANNOTATIONS: damaged.jsonl
  held_out:
    NAME: JsonLinesCaptions
    ANNOTATIONS: held_out.jsonl
  graphs:
    NAME: GqaSceneGraphs
    ANNOTATIONS: graphs.json
    IMAGE_ROOT: pictures
  other_graphs:
    NAME: GqaSceneGraphs
    ANNOTATIONS: other_graphs.json
    IMAGE_ROOT: pictures
  corpus:
    NAME: TextCorpus
    FILES: corpus.txt
  shards:
    NAME: WebDataset
    FILES: shard{0..3}.tar
  videos:
    NAME: JsonLinesCaptions
    ANNOTATIONS: videos.jsonl
  few_videos:
    NAME: Subset
    DATASET: videos
    COUNT: 3
    PREFIX: true
  clips:
    NAME: PinClips
    ROOT: videos
  windows:
    NAME: VideoFolder
    ROOT: videos
    LENGTH: 3
    STRIDE: 2
  frames:
    NAME: FrameFolder
    ROOT: frames
EXCLUDE:
- <released>/stored/exclusions.json
TASK_DEFAULTS:
  BATCH_SIZE: 4
  TRANSFORMS:
  - NAME: RandomCrop
    SIZE: 48
  - RandomFlip
  - Normalize
TASKS:
  caption:
    TYPE: Caption
    TRAIN: damaged
    TEST:
      val: held_out
    HEAD:
      DIM: 4
      LAYERS: 1
      MAX_TOKENS: 4
  retrieval:
    TYPE: Retrieval
    TRAIN: scenes
    TEST:
      val: held_out
    HEAD:
      DIM: 4
  words:
    TYPE:
      NAME: MaskedLM
      MASK_PROB: 0.5
    TRAIN:
      NAME: PinCrashing
      SIZE: 4
    TEST:
      val: corpus
  matching:
    TYPE:
      NAME: Matching
      MAX_LENGTH: 12
    TRAIN: scenes
    TEST:
      val: held_out
  choice:
    TYPE: MultipleChoice
    TRAIN: questions
    TEST:
      val: few_questions
    TRANSFORMS:
    - Normalize
  referring:
    TYPE: ReferringExpression
    TRAIN: questions
    TEST:
      val: few_questions
    TRANSFORMS:
    - Normalize
  graphs:
    TYPE: SceneGraph
    TRAIN:
      NAME: GqaSceneGraphs
      ANNOTATIONS: graphs.json
    TEST:
      val:
        NAME: GqaSceneGraphs
        ANNOTATIONS: other_graphs.json
    HEAD:
      DIM: 4
      FREQUENCY_PRIOR: true
  frames:
    TYPE: FrameSequence
    TRAIN: frames
    TEST:
      val: frames
    TRANSFORMS:
    - NAME: RandomCrop
      SIZE: 16
    HEAD:
      SCALE: 2
      WIDTH: 2
      DEPTH: 1
MODEL:
  NAME: MultiTaskModel
  WEIGHTS: ''
  BACKBONE_OPTIONS:
    channels:
    - 4
    - 4
    - 4
    - 4
    stem_width: 4
  TEXT_OPTIONS:
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 4
    max_position_embeddings: 24
STORAGE:
  PROFILES: {}
  PATIENCE: 900.0
  CONCURRENCY: 16
VIDEO:
  DECODER: pyav
  DEVICE: cpu
  THREADS: 1
DATALOADER:
  NUM_WORKERS: 1
  START_METHOD: ''
  ACCUM_STEPS: 2
  MIXER:
    NAME: RoundRobinMixer
  SYNC: broadcast
  DECODE: fast
  PREFETCH_MB: 1024
  SAMPLE_TIMEOUT: 120.0
  MAX_FAILURE_RATE: 0.9
  SKIP_STEPS: []
  ACCEPT_CHANGED_DATA: false
SOLVER:
  MAX_ITER: 16
  EPOCHS: {}
  OPTIMIZER: AdamW
  BASE_LR: 0.01
  LR_FACTORS: {}
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.01
  WARMUP_ITERS: 3
  LR_SCHEDULE: cosine
  STEPS: []
  GAMMA: 0.1
  CLIP_GRAD_NORM: 0.0
  PRECISION: float32
  PARALLELISM: ddp
  CHECKPOINT_PERIOD: 8
  KEEP_CHECKPOINTS: 5
TEST:
  EVAL_PERIOD: 8
  BEST_METRIC: words/val/perplexity
  BEST_MODE: max
  SKIP_BAD_SAMPLES: false
