"""From arguments to a checked config. Nothing here imports torch until it checks a target."""
