"""Measuring, tuning and checking a pipeline, for `task=bench`, `tune` and `doctor`."""
