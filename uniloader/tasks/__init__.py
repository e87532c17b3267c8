"""One training objective per file; each registers itself in `TASKS`."""
