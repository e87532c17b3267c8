IMPORTS: [plugins.py]
SEED: 7
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: bert/vocab.txt}
DATALOADER: {NUM_WORKERS: 0, MAX_FAILURE_RATE: 0.9}
DATASETS:
  scenes: {NAME: PinScenes}
  few_scenes: {NAME: PinScenes, SIZE: 3}
  questions: {NAME: PinQuestions}
  few_questions: {NAME: PinQuestions, SIZE: 3}
  coco: {NAME: CocoCaptions, ANNOTATIONS: coco.json, IMAGE_ROOT: pictures}
  few: {NAME: Subset, DATASET: coco, COUNT: 3, PREFIX: true}
  damaged: {NAME: JsonLinesCaptions, ANNOTATIONS: damaged.jsonl}
  held_out: {NAME: JsonLinesCaptions, ANNOTATIONS: held_out.jsonl}
  graphs: {NAME: GqaSceneGraphs, ANNOTATIONS: graphs.json, IMAGE_ROOT: pictures}
  other_graphs: {NAME: GqaSceneGraphs, ANNOTATIONS: other_graphs.json, IMAGE_ROOT: pictures}
  corpus: {NAME: TextCorpus, FILES: corpus.txt}
  shards: {NAME: WebDataset, FILES: "shard{0..3}.tar"}
  videos: {NAME: JsonLinesCaptions, ANNOTATIONS: videos.jsonl}
  few_videos: {NAME: Subset, DATASET: videos, COUNT: 3, PREFIX: true}
  clips: {NAME: PinClips, ROOT: videos}
  windows: {NAME: VideoFolder, ROOT: videos, LENGTH: 3, STRIDE: 2}
  frames: {NAME: FrameFolder, ROOT: frames}
TASK_DEFAULTS: {BATCH_SIZE: 4}
