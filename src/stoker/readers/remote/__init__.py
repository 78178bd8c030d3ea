"""Data that is given by URL: a local copy of it, which the readers then read."""
