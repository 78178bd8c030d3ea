"""The LightningDataModules, and an example Dataset to copy."""
