"""A run: its folder, the objects of its config, its checkpoints, resuming, sweeps and ranks."""
