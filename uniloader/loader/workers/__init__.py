"""A pool of worker processes that answers typed requests through shared memory."""
