draws_everywhere:
  workers: [fork]
  task:
    TYPE: PinProbe
    TRAIN: PinDrawingData
    TEST: {val: {NAME: PinDrawingData, SIZE: 3}}
    TRANSFORMS: [PinDraws, {NAME: RandomCrop, SIZE: 40}, PinDraws, RandomFlip]
draws_on_a_built_in_format:
  task: {TYPE: PinProbe, TRAIN: coco, TRANSFORMS: [{NAME: RandomResizedCrop, SIZE: 24}, PinDraws]}
draws_behind_wrappers:
  task:
    TYPE: PinProbe
    TRAIN: [few, {NAME: Subset, DATASET: PinDrawingData, COUNT: 5}]
    TRANSFORMS: [&small {NAME: Resize, SIZE: 20}]
draws_on_text_only:
  task: {TYPE: PinProbe, TRAIN: corpus, TRANSFORMS: [*small, PinDraws, RandomFlip, Normalize, PinLateShift]}
pixels_between_geometry: &between
  task:
    TYPE: PinProbe
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS:
      - {NAME: ResizeShortestEdge, SIZE: 40}
      - PinPaint
      - {NAME: RandomCrop, SIZE: 32}
      - RandomFlip
      - Normalize
pixels_between_geometry_exact: {<<: *between, DATALOADER: {DECODE: exact}}
after_normalize:
  workers: [fork]
  task:
    TYPE: Caption
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS: [{NAME: ResizeShortestEdge, SIZE: 20}, Normalize, PinLateShift]
moves_boxes:
  task:
    TYPE: PinProbe
    TRAIN: scenes
    TEST: {val: few_scenes}
    TRANSFORMS: [{NAME: ResizeShortestEdge, SIZE: 40}, PinTranspose, {NAME: RandomCrop, SIZE: 30}, RandomFlip]
own_images:
  workers: [fork]
  task: {TYPE: PinOwnImages, TRAIN: coco, TRANSFORMS: [*small, Normalize, PinLateShift]}
own_float_images:
  task: {TYPE: {NAME: PinOwnImages, AS_FLOAT: true}, TRAIN: coco, TRANSFORMS: [*small, Normalize]}
finish_of_a_subclass:
  workers: [fork]
  task: {TYPE: PinFinishing, TRAIN: coco, TEST: {val: few}, TRANSFORMS: [*small, Normalize]}
size_divisor:
  task:
    TYPE: {NAME: PinProbe, TRAITS: {size_divisor: 14}}
    TRAIN: coco
    TRANSFORMS: [{NAME: ResizeShortestEdge, SIZE: 20}]
no_pixels:  # so the damaged files are no bad samples
  task:
    TYPE: {NAME: PinProbe, REQUIRES: [image], TRAITS: {uses_pixels: false}}
    TRAIN: [damaged, few_scenes]
    BATCH_SIZE: 7
    TRANSFORMS: [*small, RandomFlip, Normalize]
options_called_processor_and_messages:
  task:
    TYPE: {NAME: PinOptionTask, PROCESSOR: of the task, MESSAGES: [a, b]}
    TRAIN: {NAME: PinOptionData, PROCESSOR: of the data, MESSAGES: 1}
    TEST: {val: {NAME: PinOptionData, PROCESSOR: of the test data}}
    SAMPLER: {NAME: PinOptionSampler, PROCESSOR: abc, MESSAGES: 2}
    TRANSFORMS:
      - {NAME: PinOptionTransform, PROCESSOR: of the transform, MESSAGES: 3}
      - PinDefaultOptions
      - {NAME: PinConfiguredOptions, PROCESSOR: from the config}
required_extras:
  workers: [fork]
  task:
    TYPE: &all {NAME: PinProbe, REQUIRES: [images, videos, messages, answers]}
    TRAIN: PinExtras
    TEST: {val: {NAME: PinExtras, SIZE: 2}}
    TRANSFORMS: [*small, Normalize]
required_extras_beside_a_picture:
  task:
    TYPE: *all
    TRAIN: {NAME: PinExtras, WITH_PICTURE: true}
    BATCH_SIZE: 2
    TRANSFORMS: [*small, Normalize]
lacking_images: &lacking
  keys_only: true
  batches: 6
  task: {TYPE: *all, TRAIN: {NAME: PinExtras, LACKING: images}}
lacking_images_beside_a_picture:
  {<<: *lacking, task: {TYPE: *all, TRAIN: {NAME: PinExtras, LACKING: images, WITH_PICTURE: true}}}
lacking_videos: {<<: *lacking, task: {TYPE: *all, TRAIN: {NAME: PinExtras, LACKING: videos}}}
lacking_messages: {<<: *lacking, task: {TYPE: *all, TRAIN: {NAME: PinExtras, LACKING: messages}}}
lacking_answers: {<<: *lacking, task: {TYPE: *all, TRAIN: {NAME: PinExtras, LACKING: answers}}}
