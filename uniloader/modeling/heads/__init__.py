"""One head per file; each registers itself in `HEADS`."""
