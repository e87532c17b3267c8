"""Looking at the data before a run, and after it."""
