"""What happens to a sample on its way to the batch; each registers itself in `TRANSFORMS`."""
