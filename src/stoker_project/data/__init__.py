"""The LightningDataModules, and a Dataset to copy."""
