"""Our stream in others' tools: one file each, which imports its tool."""
