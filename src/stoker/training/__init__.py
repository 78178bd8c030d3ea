"""The parts that meet Lightning: the Trainer, its callbacks, and the base of data modules."""
