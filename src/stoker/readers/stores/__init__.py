"""Readers of image stores that need an optional dependency: HDF5, LMDB and WebDataset."""
