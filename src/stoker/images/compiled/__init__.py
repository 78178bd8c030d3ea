"""The compiled code that makes a batch of images. `one_pass.py` is the way in."""
