"""Train a model. See `python train.py --help`."""

# Spawned workers run this file's top level again, so everything stays under the guard.
if __name__ == "__main__":
    import sys
    from pathlib import Path

    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here / "src"))  # This checkout's code, whatever else is installed.

    from stoker.cli import main

    sys.exit(main(here / "conf"))
