"""Orders in which a task visits its dataset; each registers itself in `SAMPLERS`."""
