# VG150 with graph-rcnn's data settings: larger images, and training only on relations whose
# boxes overlap. DATA_ROOT holds vg/, with VG-SGG.h5, VG-SGG-dicts.json and the pixels in imdb_1024.h5.
_BASE_: vg150_sgb.yaml
OUTPUT_DIR: output/vg150_graph_rcnn

DATASETS:
  vg:
    GRAPHS: vg/VG-SGG.h5
    DICTS: vg/VG-SGG-dicts.json
    PIXELS: vg/imdb_1024.h5
    IMAGE_DATA: null
    IMAGE_ROOT: null

TASK_DEFAULTS:
  TRANSFORMS:
    - {NAME: ResizeShortestEdge, SIZE: 800, MAX_SIZE: 1024}
    - {NAME: Normalize, CHANNELS: BGR, SCALE: 1, MEAN: [102.9801, 115.9465, 122.7717], STD: 1}

TASKS:
  graphs:
    TRAIN: {NAME: vg, SPLIT: train, REQUIRE_OVERLAP: true}
