"""Your project: plain Lightning files on top of the engine. Start reading at `train.py`."""
