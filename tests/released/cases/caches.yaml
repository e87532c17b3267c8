# Each takes two passes, so that the second one hits.
original:
  task: &task
    TYPE: PinProbe
    CACHE: OriginalCache
    TRAIN: few
    TEST: {val: few}
    BATCH_SIZE: 3
    TRANSFORMS: [{NAME: RandomResizedCrop, SIZE: 32}, RandomFlip, Normalize]
resized: {task: {<<: *task, CACHE: ResizedCache}, workers: [fork]}
resized_exact: {task: {<<: *task, CACHE: {NAME: ResizedCache, SIZE: 20}}, DATALOADER: {DECODE: exact}}
decoded: {task: {<<: *task, CACHE: DecodedCache}}
decoded_and_padded:
  task:
    <<: *task
    CACHE: DecodedCache
    TRAIN: few_scenes
    TEST: {}
    TRANSFORMS: [{NAME: PadResize, SIZE: 32}]
original_videos: {task: {<<: *task, TRAIN: few_videos, TEST: {}}}
resized_videos: {task: {<<: *task, CACHE: ResizedCache, TRAIN: few_videos, TEST: {}}}
decoded_videos: {task: {<<: *task, CACHE: DecodedCache, TRAIN: few_videos, TEST: {}}}
