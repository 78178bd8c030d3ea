"""Ways to find images in stores that need an extra: HDF5, LMDB and WebDataset."""
