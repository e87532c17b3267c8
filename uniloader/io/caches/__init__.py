"""Media caches, which a task chooses with `CACHE`, and the store that they keep their entries in."""
