# Uni-Perceiver's image-text data and text corpus, in its batch layout. The reference model trains on it as it
# is; name your own under MODEL. The weights, batch sizes and schedule are a starting point, not the paper's.
_BASE_: base.yaml   # its TRANSFORMS are Uni-Perceiver's clip_transforms
OUTPUT_DIR: output/uni_perceiver
TOKENIZER: {NAME: ClipTokenizer, PATH: bpe_simple_vocab_16e6.txt.gz}
MODEL: {NAME: MultiTaskModel, BACKBONE: resnet50.a1_in1k}
DATALOADER: {NUM_WORKERS: 4}
SOLVER: {MAX_ITER: 200000, BASE_LR: 2e-4, WARMUP_ITERS: 5000, CHECKPOINT_PERIOD: 5000}
TEST: {EVAL_PERIOD: 20000}

DATASETS:
  coco_train: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_train113k.json, IMAGE_ROOT: coco}
  coco_val: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_val5k.json, IMAGE_ROOT: coco}
  coco_test: {NAME: CocoCaptions, ANNOTATIONS: coco/captions_test5k.json, IMAGE_ROOT: coco}
  flickr_train:
    {NAME: FlickrCaptions, ANNOTATIONS: flickr30k/all_data_final_train_2014.jsonline, IMAGE_ROOT: flickr30k/images}
  flickr_val:
    {NAME: FlickrCaptions, ANNOTATIONS: flickr30k/all_data_final_val_set0_2014.jsonline, IMAGE_ROOT: flickr30k/images}
  flickr_test:
    {NAME: FlickrCaptions, ANNOTATIONS: flickr30k/all_data_final_test_set0_2014.jsonline, IMAGE_ROOT: flickr30k/images}
  # Uni-Perceiver trains on the validation files too. To hold them out, remove them from these two lists.
  coco: [coco_train, coco_val]
  flickr: [flickr_train, flickr_val]
  vg: {NAME: VisualGenomeCaptions, ANNOTATIONS: vg/vg_captions_128filter.json, IMAGE_ROOT: vg, ADD_FULL_STOP: true}
  sbu:
    NAME: SbuCaptions
    ANNOTATIONS: sbu/subcaption.json
    IMAGE_ROOT: sbu/images
    REPLACE: {<PERSON>: person}
    ADD_FULL_STOP: true
  cc3m:
    NAME: JsonLinesCaptions
    ANNOTATIONS: cc3m/train_spacy.json
    IMAGE_ROOT: cc3m
    REPLACE: {<PERSON>: person}
    ADD_FULL_STOP: true
  cc12m:
    NAME: JsonLinesCaptions
    ANNOTATIONS: cc12m/train_available.json
    IMAGE_ROOT: cc12m
    REPLACE: {<PERSON>: person}
    ADD_FULL_STOP: true
  yfcc:
    NAME: JsonLinesCaptions
    ANNOTATIONS: yfcc/yfcc100m_subset_available_untokenized.json
    IMAGE_ROOT: yfcc
    RANDOM_CAPTION: true
  bookswiki: {NAME: TextCorpus, FILES: bookswiki/bookswiki.doc, PACK_WORDS: 128}

TASK_DEFAULTS:
  TYPE: {NAME: UniPerceiverLayout, TASK: {NAME: Caption, MAX_LENGTH: 50}}

TASKS:
  coco_caption: {TRAIN: coco, TEST: {test: coco_test}}
  flickr_caption: {TRAIN: flickr, TEST: {test: flickr_test}, WEIGHT: 0.5}
  vg_caption: {TRAIN: vg, TYPE: {TASK: {MAX_LENGTH: 30}}}
  sbu_caption: {TRAIN: sbu}
  cc3m_caption: {TRAIN: cc3m, WEIGHT: 2}
  cc12m_caption: {TRAIN: cc12m, WEIGHT: 4}
  yfcc_caption: {TRAIN: yfcc, WEIGHT: 4}
  coco_retrieval: {TRAIN: coco, TEST: {test: coco_test}, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  flickr_retrieval:
    {TRAIN: flickr, TEST: {test: flickr_test}, WEIGHT: 0.5, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  vg_retrieval: {TRAIN: vg, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 30}}}
  sbu_retrieval: {TRAIN: sbu, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  cc3m_retrieval: {TRAIN: cc3m, WEIGHT: 2, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  cc12m_retrieval: {TRAIN: cc12m, WEIGHT: 4, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  yfcc_retrieval: {TRAIN: yfcc, WEIGHT: 4, TYPE: {TASK: {NAME: Retrieval, MAX_LENGTH: 50}}}
  bookswiki_mlm:
    TYPE: {TASK: {NAME: MaskedLM, MAX_LENGTH: 128, PAD_TO_MAX: true, MASK_ENDS: true}}
    TRAIN: bookswiki
    WEIGHT: 4
