"""What stands behind a `MetaLoader`: a config's tasks, or a user's own loaders."""
