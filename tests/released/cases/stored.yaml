chunks:
  workers: [fork]
  batches: 4
  DATASETS: {chunks: {NAME: ArrowChunks, FILES: <released>/stored/chunks}}
  task: {TYPE: {NAME: PinProbe, FIELDS: text texts}, TRAIN: chunks, TEST: {val: chunks}, BATCH_SIZE: 3}
vocabulary:
  DATASETS: {other_graphs: {VOCABULARY: <released>/stored/run/vocabulary/graphs.json}}
  task:
    TYPE: {NAME: PinProbe, FIELDS: labels attributes relations}
    TRAIN: other_graphs
    BATCH_SIZE: 3
    TRANSFORMS: [RandomFlip]
exclusions: &excluding
  keys_only: true
  batches: 12
  EXCLUDE: <released>/stored/exclusions.json
  TASK_DEFAULTS: {TYPE: {NAME: PinProbe, TRAITS: {uses_pixels: false}}}
  task: {TRAIN: [damaged, scenes, few_videos], TEST: {val: damaged}}
exclusions_in_order: {<<: *excluding, task: {TRAIN: damaged, SAMPLER: SequentialSampler, BATCH_SIZE: 1}}
exclusions_of_renamed_data:
  {<<: *excluding, task: {TRAIN: {NAME: JsonLinesCaptions, ANNOTATIONS: damaged.jsonl}}}
exclusions_of_changed_data: {<<: *excluding, DATASETS: {scenes: {SIZE: 15}}, task: {TRAIN: scenes}}
