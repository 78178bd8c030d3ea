"""The reader of arrays in NumPy's, torch's and MNIST's files."""
