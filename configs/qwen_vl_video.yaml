# Qwen2.5-VL, tuned with LoRA on conversations about images and about videos. It needs the extra peft.
# DATA_ROOT holds images.json and videos.json, in LLaVA's form, and the files that they name. It has not been run at this size.
OUTPUT_DIR: output/qwen_vl_video
MODEL:
  NAME: HuggingFaceModel
  PATH: Qwen/Qwen2.5-VL-3B-Instruct
  DTYPE: bfloat16
  FREEZE: [model.visual]
  LORA: {R: 16, LORA_ALPHA: 32, TARGET_MODULES: [q_proj, k_proj, v_proj, o_proj]}
  GRADIENT_CHECKPOINTING: true
DATALOADER: {NUM_WORKERS: 4}
SOLVER: {MAX_ITER: 1000, BASE_LR: 1e-4, WARMUP_ITERS: 30, CLIP_GRAD_NORM: 1.0}
TASK_DEFAULTS:
  TYPE: {NAME: Chat, MAX_LENGTH: 8192}
TASKS:
  images:
    BATCH_SIZE: 32
    PROCESSOR: {OPTIONS: {max_pixels: 1003520}}   # 1,280 tokens of 28×28 pixels
    TRAIN: {NAME: Conversations, ANNOTATIONS: images.json}
  videos:
    BATCH_SIZE: 8
    PROCESSOR: {OPTIONS: {max_pixels: 200704}}    # 256 tokens for each pair of frames
    TRANSFORMS: [{NAME: SampleFrames, FPS: 2, NUM_FRAMES: 32, SHORT: keep, LONG: spread}]   # 2 a second, and at most 32
    TRAIN: {NAME: Conversations, ANNOTATIONS: videos.json}
