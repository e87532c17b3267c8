# Text-to-video retrieval on MSR-VTT's 1k-A split, straight from the video files.
# DATA_ROOT holds msrvtt/videos/<video_id>.mp4 and two tables with the columns video_id and sentence.
_BASE_: base.yaml
OUTPUT_DIR: output/msrvtt_retrieval
TOKENIZER: {NAME: HuggingFaceTokenizer, PATH: google-bert/bert-base-uncased}
MODEL:
  NAME: MultiTaskModel
  BACKBONE: resnet50.a1_in1k
  TEXT_ENCODER: google-bert/bert-base-uncased
DATALOADER: {NUM_WORKERS: 8}
SOLVER: {MAX_ITER: 14000, BASE_LR: 1e-4, LR_FACTORS: {text_encoders: 0.2}, WARMUP_ITERS: 500}
TEST: {EVAL_PERIOD: 2000}

DATASETS:
  msrvtt_train: {NAME: TableCaptions, ANNOTATIONS: msrvtt/train.csv, IMAGE_ROOT: msrvtt/videos}
  msrvtt_test: {NAME: TableCaptions, ANNOTATIONS: msrvtt/MSRVTT_JSFUSION_test.csv, IMAGE_ROOT: msrvtt/videos}

TASKS:
  retrieval:
    TYPE: {NAME: Retrieval, MAX_LENGTH: 32}
    TRAIN: msrvtt_train
    TEST: {test: msrvtt_test}
    TRANSFORMS:
      - {NAME: SampleFrames, NUM_FRAMES: 8}
      - {NAME: ResizeShortestEdge, SIZE: 224}
      - {NAME: RandomCrop, SIZE: 224}
      - Normalize
