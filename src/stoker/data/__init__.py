"""Datasets as a run sees them: read, split into `Samples`, and served by loaders."""
