"""Build arrays once, map them into memory, and evict them when they are stale."""
