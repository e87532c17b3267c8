none:
  task: {TYPE: PinProbe, TRAIN: {NAME: ImageFolder, ROOT: odd}}
  portable: false
resize:
  task:
    TYPE: PinProbe
    TRAIN: scenes
    TEST: {val: few_scenes}
    TRANSFORMS:
      - {NAME: Resize, SIZE: [20, 28], INTERPOLATION: nearest}
      - {NAME: RandomFlip, KEEP_DIRECTIONS: false}
shortest_edge_and_crop: &crop
  task:
    TYPE: PinProbe
    TRAIN: scenes
    TEST: {val: few_scenes}
    TRANSFORMS:
      - {NAME: ResizeShortestEdge, SIZE: [28, 33, 40], MAX_SIZE: 50, INTERPOLATION: bicubic}
      - {NAME: RandomCrop, SIZE: 25}
      - RandomFlip
      - Normalize
shortest_edge_and_crop_exact: {<<: *crop, DATALOADER: {DECODE: exact}}
resized_crop: &resized_crop
  task:
    TYPE: PinProbe
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS: [RandomFlip, {NAME: RandomResizedCrop, SIZE: [20, 30], INTERPOLATION: lanczos}]
resized_crop_exact: {<<: *resized_crop, DATALOADER: {DECODE: exact}}
shrink_and_enlarge: &blur  # only exact decoding blurs
  task: {TYPE: PinProbe, TRAIN: coco, TRANSFORMS: [{NAME: Resize, SIZE: 12}, {NAME: Resize, SIZE: 60}]}
shrink_and_enlarge_exact: {<<: *blur, DATALOADER: {DECODE: exact}}
crops_keep_named_boxes:
  task:
    TYPE: PinProbe
    TRAIN: questions
    BATCH_SIZE: 2
    TEST: {val: few_questions}
    TRANSFORMS: [{NAME: RandomCrop, SIZE: 50}]
crops_that_pad:
  task:
    TYPE: PinProbe
    TRAIN: scenes
    TRANSFORMS:
      - {NAME: CenterCrop, SIZE: [61, 120]}
      - {NAME: RandomCrop, SIZE: [80, 70]}
      - {NAME: Resize, SIZE: 30}
pad_resize:
  task:
    TYPE: PinProbe
    TRAIN: scenes
    TEST: {val: few_scenes}
    TRANSFORMS:
      - {NAME: PadResize, SIZE: [24, 30]}
      - {NAME: Normalize, CHANNELS: BGR, SCALE: 1, MEAN: [103, 116, 123], STD: [1, 2, 1]}
odd_files:
  portable: false
  task:
    TYPE: PinProbe
    TRAIN: {NAME: ImageFolder, ROOT: odd}
    TRANSFORMS: [{NAME: ResizeShortestEdge, SIZE: 22}, RandomFlip, Normalize]
random_choice:
  task:
    TYPE: PinProbe
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS:
      - NAME: RandomChoice
        CHOICES:
          - {NAME: PadResize, SIZE: 24}
          - [{NAME: ResizeShortestEdge, SIZE: 30}, {NAME: RandomCrop, SIZE: 24}]
torchvision:
  task:
    TYPE: PinProbe
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS:
      - {NAME: Resize, SIZE: 24}
      - {NAME: torchvision.ColorJitter, BRIGHTNESS: 0.5, CONTRAST: 0.5, SATURATION: 0.5}
      - RandomFlip
      - Normalize
      - {NAME: torchvision.RandomErasing, P: 0.7}
imagenet:  # not on JPEGs, as the thresholds of RandAugment would magnify the rounding of a decoder
  workers: [fork]
  batches: 4
  task:
    TYPE: PinProbe
    TRAIN: PinDrawingData
    TEST: {val: held_out}
    TRANSFORMS: [{NAME: ImageNetRecipe, SIZE: 32}]
imagenet_jitter:
  task:
    TYPE: PinProbe
    TRAIN: coco
    TRANSFORMS: [{NAME: ImageNetRecipe, SIZE: 32, RAND_AUGMENT: "", ERASE_PROB: 0.7}]
texts:
  task:
    TYPE: {NAME: PinProbe, FIELDS: text texts window}
    TRAIN: scenes
    TEST: {val: few_scenes}
    TRANSFORMS:
      - Paragraph
      - {NAME: RandomCrop, SIZE: 40}
      - RandomSwapText
      - {NAME: JoinText, SEPARATOR: "|"}
      - RandomFlip
own_test_transforms:
  task:
    TYPE: PinProbe
    TRAIN: coco
    TEST: {val: few}
    TRANSFORMS: [{NAME: Resize, SIZE: 16}]
    TEST_TRANSFORMS: [{NAME: RandomCrop, SIZE: 40}, PinDraws, Normalize]
