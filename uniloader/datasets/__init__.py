"""One on-disk format per file; each registers itself in `DATASETS`."""
