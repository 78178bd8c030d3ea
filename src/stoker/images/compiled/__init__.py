"""The compiled code that makes a batch of images. `calls.py` is the way in."""
