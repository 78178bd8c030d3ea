"""Train a model. See `python train.py --help`."""

# Spawned workers run this file's top level again, so everything stays under the guard.
if __name__ == "__main__":
    import sys
    from importlib.util import find_spec
    from pathlib import Path

    here = Path(__file__).resolve().parent
    # Use the code beside this file, whatever else is installed.
    sys.path.insert(0, str(here / "src"))

    needed = ("stoker", "torch", "lightning", "hydra", "cv2", "pydantic", "platformdirs")
    missing = [name for name in needed if not find_spec(name)]
    if missing or not (3, 11) <= sys.version_info < (3, 14):
        fault = f"lacks {', '.join(missing)}" if missing else "is not supported"
        pins = "-c constraints.txt " if (here / "constraints.txt").exists() else ""
        print(
            f"error: Python {sys.version.split()[0]} at {sys.executable} {fault}.\n"
            f"With Python 3.11 to 3.13, run this in {here}:\n\n"
            f"    python -m pip install {pins}-e .\n",
            file=sys.stderr,
        )
        sys.exit(2)

    from stoker.cli import main

    # This argument tells the engine where the project is.
    sys.exit(main(here / "conf"))
