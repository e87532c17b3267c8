second_of_two:
  rank: [1, 2]
  batches: 4
  workers: [fork, spawn]
  DATALOADER: {SYNC: seed}
  TASK_DEFAULTS: {TRANSFORMS: &usual [{NAME: RandomResizedCrop, SIZE: 24}, RandomFlip, Normalize]}
  TASKS:
    caption: {TYPE: Caption, TRAIN: coco}
    matching: {TYPE: {NAME: Matching, MAX_LENGTH: 12}, TRAIN: coco}
    probe: {TYPE: PinProbe, TRAIN: PinDrawingData}
filler_in_evaluation:
  rank: [1, 2]
  DATALOADER: {SYNC: seed}
  task: {TYPE: PinProbe, TRAIN: coco, TEST: {val: few}, TEST_BATCH_SIZE: 1, TRANSFORMS: *usual}
bad_files: &bad
  batches: 6
  workers: [fork]
  TEST: {SKIP_BAD_SAMPLES: true}
  DATALOADER: {SYNC: seed}
  task: {TYPE: Caption, TRAIN: damaged, TEST: {val: damaged}, TRANSFORMS: *usual}
bad_files_on_second_of_two: {<<: *bad, rank: [1, 2], workers: []}
bad_records:
  batches: 4
  task: {TYPE: {NAME: PinProbe, REQUIRES: [image]}, TRAIN: {NAME: PinFlawed, SIZE: 16}, TRANSFORMS: *usual}
bad_records_in_many_passes:
  keys_only: true
  batches: 30
  task: {TYPE: {NAME: PinProbe, REQUIRES: [image]}, TRAIN: {NAME: PinFlawed, SIZE: 14}, BATCH_SIZE: 3}
