# SmolVLM, tuned with LoRA on conversations, captions and questions in one stream. It needs the extra peft.
# DATA_ROOT holds llava/llava_instruct_150k.json, COCO 2017 in coco/, and VQAv2's files in vqa/.
OUTPUT_DIR: output/smolvlm_mixture
MODEL:
  NAME: HuggingFaceModel
  PATH: HuggingFaceTB/SmolVLM-256M-Instruct
  FREEZE: [model.vision_model]
  LORA: {R: 16, LORA_ALPHA: 32, TARGET_MODULES: [q_proj, k_proj, v_proj, o_proj]}
PROCESSOR:
  OPTIONS: {do_image_splitting: false}   # one tile of 64 tokens for an image, in place of 13 or 17
SOLVER: {MAX_ITER: 2000, BASE_LR: 2e-4, WARMUP_ITERS: 60, CLIP_GRAD_NORM: 1.0}
DATASETS:
  conversations: {NAME: Conversations, ANNOTATIONS: llava/llava_instruct_150k.json, IMAGE_ROOT: coco/train2017}
  captions: {NAME: CocoCaptions, ANNOTATIONS: coco/annotations/captions_train2017.json, IMAGE_ROOT: coco/train2017}
  captions_val: {NAME: CocoCaptions, ANNOTATIONS: coco/annotations/captions_val2017.json, IMAGE_ROOT: coco/val2017}
  questions:
    NAME: VqaQuestions
    QUESTIONS: vqa/v2_OpenEnded_mscoco_train2014_questions.json
    ANNOTATIONS: vqa/v2_mscoco_train2014_annotations.json
    IMAGE_ROOT: coco/train2017
    PATH_TEMPLATE: "{image_id:012d}.jpg"
TASK_DEFAULTS: {BATCH_SIZE: 16}
TASKS:
  chat:
    TYPE: {NAME: Chat, MAX_LENGTH: 1024}
    WEIGHT: 2
    TRAIN: conversations
  caption:
    TYPE: {NAME: Caption, PROMPT: Describe the image in one sentence., GENERATE: {MAX_NEW_TOKENS: 24}}
    TRAIN: captions
    TEST: {val: captions_val}
  vqa:
    TYPE: {NAME: Vqa, PROMPT: "{question}\nAnswer in one word or phrase.", GENERATE: {MAX_NEW_TOKENS: 10}}
    TRAIN: questions
