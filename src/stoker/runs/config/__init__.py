"""Compose and check the config. Nothing here imports torch until it checks a `_target_`."""
