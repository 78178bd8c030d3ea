"""The compiled code that makes a batch of images. Python calls it through `calls.py`."""
