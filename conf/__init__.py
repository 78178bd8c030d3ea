"""Hydra reads an installed config folder only if it is a package."""
