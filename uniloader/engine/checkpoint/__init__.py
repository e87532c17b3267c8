"""Saving and resuming a run. Each format is one file here, and is listed in `checkpointer.FORMATS`."""
