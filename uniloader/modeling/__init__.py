"""The reference model, and one head per file."""
