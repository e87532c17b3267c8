"""Which task each step belongs to, and which records are in each of its batches."""
