shuffle: &keys
  keys_only: true
  batches: 14
  TASK_DEFAULTS: {TYPE: {NAME: PinProbe, TRAITS: {uses_pixels: false}}, TRAIN: {NAME: PinTexts, SIZE: 26}}
  task: {SAMPLER: ShuffleSampler}
shuffle_of_many: {<<: *keys, seek: 1000000, task: {TRAIN: {NAME: PinTexts, SIZE: 100003}}}
another_seed: {<<: *keys, SEED: 0}
sequential: {<<: *keys, task: {SAMPLER: SequentialSampler}}
limited: {<<: *keys, task: {SAMPLER: {NAME: LimitedSampler, LIMIT: 9}}}
aspect_groups: {<<: *keys, task: {SAMPLER: AspectGroupSampler}}
aspect_groups_in_order: {<<: *keys, task: {SAMPLER: {NAME: AspectGroupSampler, SHUFFLE: false}}}
shard_shuffle: {<<: *keys, task: {SAMPLER: {NAME: ShardShuffleSampler, WINDOW: 2}}}
shards_of_a_list: {<<: *keys, portable: false, task: {TRAIN: [shards, scenes], SAMPLER: ShardShuffleSampler}}
mixture:
  <<: *keys
  task: {TRAIN: [scenes, PinTexts, corpus], SAMPLER: {NAME: MixtureSampler, WEIGHTS: [3, 2, 1]}}
node_split: &two_nodes
  <<: *keys
  launcher: {RANK: 2, WORLD_SIZE: 4, LOCAL_WORLD_SIZE: 2}
  DATALOADER: {SYNC: seed}
  task: {SAMPLER: NodeSplitSampler, BATCH_SIZE: 8}
node_distributed: {<<: *two_nodes, task: {SAMPLER: NodeDistributedSampler, BATCH_SIZE: 8}}
own_sampler: {<<: *keys, workers: [fork], task: {SAMPLER: PinDrawingSampler}}
list: {<<: *keys, task: {TRAIN: [coco, scenes]}}
subset: {<<: *keys, task: {TRAIN: {NAME: Subset, DATASET: [coco, scenes], FRACTION: 0.4}}}
subset_by_picture: {<<: *keys, task: {TRAIN: {NAME: Subset, DATASET: scenes, COUNT: 6, BY: picture, SEED: 3}}}

weighted: &mixed
  keys_only: true
  batches: 150  # into the third block of steps
  workers: [fork]
  TASK_DEFAULTS: {TYPE: PinProbe, BATCH_SIZE: 1}
  TASKS:
    a: {TRAIN: PinTexts, WEIGHT: 3}
    bb: {TRAIN: {NAME: PinTexts, SIZE: 70}, WEIGHT: 1.5}
    ccc: {TRAIN: corpus, WEIGHT: 0.4}
  DATALOADER: {MIXER: WeightedMixer}
temperature: {<<: *mixed, workers: [], DATALOADER: {MIXER: {NAME: TemperatureMixer, TEMPERATURE: 1.5}}}
round_robin: {<<: *mixed, workers: [], DATALOADER: {MIXER: RoundRobinMixer}}
schedule:
  <<: *mixed
  workers: []
  DATALOADER:
    MIXER:
      NAME: ScheduleMixer
      STAGES: [{STEP: 10, WEIGHTS: {ccc: 5}}, {STEP: 50, WEIGHTS: {a: 0}, RAMP: 70}]
losses: {<<: *mixed, DATALOADER: {MIXER: {NAME: LossMixer, PERIOD: 16, DELAY: 16, SMOOTHING: 0.5}}}
own_mixer: {<<: *mixed, workers: [], DATALOADER: {MIXER: PinMixer}}
accumulation_and_skips: {<<: *mixed, batches: 40, DATALOADER: {ACCUM_STEPS: 3, SKIP_STEPS: [0, 4, 9]}}
far_step: {<<: *mixed, workers: [], batches: 20, seek: 123456}
