"""Self-contained HTML pages of batches. They have no script, and make no request."""
