"""Users' own datasets as they are: lists, detectron2's dicts, and torch's map-style datasets."""
