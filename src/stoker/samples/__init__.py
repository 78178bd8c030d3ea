"""Samples of any data type, with their labels, content hashes, hold-outs and omissions."""
