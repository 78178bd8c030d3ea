"""Samples and targets that are stored as arrays, in .npy, .npz or .pt files."""
