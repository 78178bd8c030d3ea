"""Data modules: each shows the whole way from files to batches."""
