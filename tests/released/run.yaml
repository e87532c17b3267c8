# The stored run: a task for each built-in head, on a tiny model. Its pixels come from
# lossless files and are never resized, so that its checksums hold with any decoder.
EXCLUDE: <released>/stored/exclusions.json
MODEL:
  BACKBONE_OPTIONS: {channels: [4, 4, 4, 4], stem_width: 4}
  TEXT_OPTIONS:
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 4
    max_position_embeddings: 24
DATALOADER: {NUM_WORKERS: 1, MIXER: RoundRobinMixer, ACCUM_STEPS: 2}
SOLVER: {MAX_ITER: 16, BASE_LR: 0.01, WARMUP_ITERS: 3, CHECKPOINT_PERIOD: 8}
# The perplexity falls, so the stored best stays the best only if a resume reads best.json.
TEST: {EVAL_PERIOD: 8, BEST_METRIC: words/val/perplexity, BEST_MODE: max}
DATASETS:
  scenes: {ENCODING: PNG}
  questions: {ENCODING: PNG}
  few_questions: {ENCODING: PNG}
TASK_DEFAULTS: {TRANSFORMS: [{NAME: RandomCrop, SIZE: 48}, RandomFlip, Normalize]}
TASKS:
  caption: {TYPE: Caption, TRAIN: damaged, TEST: {val: held_out}, HEAD: {DIM: 4, LAYERS: 1, MAX_TOKENS: 4}}
  retrieval: {TYPE: Retrieval, TRAIN: scenes, TEST: {val: held_out}, HEAD: {DIM: 4}}
  words: {TYPE: {NAME: MaskedLM, MASK_PROB: 0.5}, TRAIN: {NAME: PinCrashing, SIZE: 4}, TEST: {val: corpus}}
  matching: {TYPE: {NAME: Matching, MAX_LENGTH: 12}, TRAIN: scenes, TEST: {val: held_out}}
  choice: {TYPE: MultipleChoice, TRAIN: questions, TEST: {val: few_questions}, TRANSFORMS: [Normalize]}
  referring:
    {TYPE: ReferringExpression, TRAIN: questions, TEST: {val: few_questions}, TRANSFORMS: [Normalize]}
  graphs:
    TYPE: SceneGraph
    TRAIN: {NAME: GqaSceneGraphs, ANNOTATIONS: graphs.json}
    TEST: {val: {NAME: GqaSceneGraphs, ANNOTATIONS: other_graphs.json}}
    HEAD: {DIM: 4, FREQUENCY_PRIOR: true}
  frames:
    TYPE: FrameSequence
    TRAIN: frames
    TEST: {val: frames}
    TRANSFORMS: [{NAME: RandomCrop, SIZE: 16}]
    HEAD: {SCALE: 2, WIDTH: 2, DEPTH: 1}
