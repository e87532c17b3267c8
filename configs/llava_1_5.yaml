# LLaVA-1.5's instruction tuning: one pass over its 665k conversations, on 8 GPUs of 80 GB. It has not been run at this size.
# DATA_ROOT holds llava_v1_5_mix665k.json beside coco/, gqa/, ocr_vqa/, textvqa/ and vg/, and VQAv2's test questions in vqa/.
# PATH is the finished model. To repeat the paper, give it one whose projector alone has been trained.
OUTPUT_DIR: output/llava_1_5
MODEL:
  NAME: HuggingFaceModel
  PATH: llava-hf/llava-1.5-7b-hf
  FREEZE: [model.vision_tower]
  GRADIENT_CHECKPOINTING: true
DATALOADER: {NUM_WORKERS: 4}
SOLVER:
  EPOCHS: {chat: 1}
  BASE_LR: 2e-5
  WARMUP_ITERS: 156
  WEIGHT_DECAY: 0.0
  CLIP_GRAD_NORM: 1.0
  PRECISION: bfloat16
  PARALLELISM: fsdp
  CHECKPOINT_PERIOD: 500
TASKS:
  chat:
    TYPE: {NAME: Chat, MAX_LENGTH: 2048}
    BATCH_SIZE: 128
    TRAIN: {NAME: Conversations, ANNOTATIONS: llava_v1_5_mix665k.json}
  vqa:   # it writes the file for the evaluation server
    TYPE: {NAME: Vqa, PROMPT: "{question}\nAnswer the question using a single word or phrase.", GENERATE: {MAX_NEW_TOKENS: 16}}
    TEST:
      test: {NAME: VqaQuestions, QUESTIONS: vqa/v2_OpenEnded_mscoco_test2015_questions.json, IMAGE_ROOT: coco/test2015}
