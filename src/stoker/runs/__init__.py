"""Everything around a run: its folder, config, checkpoints, resuming, sweeps and ranks."""
