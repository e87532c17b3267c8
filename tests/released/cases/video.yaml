default_frames: &default
  task:
    TYPE: PinProbe
    TRAIN: videos
    TEST: {val: few_videos}
    BATCH_SIZE: 3
    TRANSFORMS: &usual
      - {NAME: ResizeShortestEdge, SIZE: 24}
      - {NAME: RandomCrop, SIZE: 20}
      - RandomFlip
      - Normalize
default_frames_exact: {<<: *default, DATALOADER: {DECODE: exact}}
pictures_among_videos:
  workers: [fork]
  task: {TYPE: PinProbe, TRAIN: [few, videos], TEST: {val: [held_out, few_videos]}, TRANSFORMS: *usual}
pictures_among_windows:
  task: {TYPE: PinProbe, TRAIN: [few, frames], TRANSFORMS: *usual}
by_stride:
  batches: 4
  task:
    TYPE: PinProbe
    TRAIN: {NAME: PinClips, ROOT: videos, WITH_PICTURES: true}
    TEST: {val: videos}
    BATCH_SIZE: 3
    TRANSFORMS: [{NAME: Resize, SIZE: 16}, {NAME: SampleFrames, NUM_FRAMES: 3}]
by_rate:
  task:
    TYPE: PinProbe
    TRAIN: [few_videos, clips]
    TEST: {val: few_videos}
    TRANSFORMS:
      - {NAME: SampleFrames, NUM_FRAMES: 3, FPS: 4, STORED_FPS: 6, SHORT: pad}
      - {NAME: Resize, SIZE: 16}
several_clips:
  workers: [fork]
  task:
    TYPE: Retrieval
    TRAIN: videos
    TEST: {val: few_videos}
    BATCH_SIZE: 3
    TRANSFORMS: [{NAME: SampleFrames, SHORT: pad, TEST_CLIPS: 2}, {NAME: Resize, SIZE: 16}, Normalize]
all_clips:
  task:
    TYPE: PinProbe
    TRAIN: clips
    TEST: {val: few_videos}
    BATCH_SIZE: 2
    TRANSFORMS: [{NAME: SampleFrames, NUM_FRAMES: 5, TEST_CLIPS: all}, {NAME: Resize, SIZE: 16}]
one_draw_per_clip:
  task:
    TYPE: PinProbe
    TRAIN: frames
    BATCH_SIZE: 2
    TRANSFORMS: [PinPaint, {NAME: ImageNetRecipe, SIZE: 24, ERASE_PROB: 1}, PinLateShift]
keeps_frames:
  batches: 4
  task:
    TYPE: {NAME: PinProbe, TRAITS: {keeps_frames: true}}
    TRAIN: clips
    BATCH_SIZE: 1
    TRANSFORMS: *usual
batch_by_frames:
  keys_only: true
  batches: 4
  TASK_DEFAULTS: {TYPE: Caption, BATCH_SIZE: 1, BATCH_FRAMES: 8, MAX_BATCH_SIZE: 6}
  TASKS: {pictures: {TRAIN: coco, TEST: {val: coco}}, clips: {TRAIN: videos}}
