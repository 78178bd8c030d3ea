"""Callbacks, and the Trainer that carries them."""
