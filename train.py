"""Train a model. See `python train.py --help`."""

# Spawned workers run this file's top level again, so everything stays under the guard.
if __name__ == "__main__":
    import sys
    from importlib.util import find_spec
    from pathlib import Path

    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here / "src"))  # This checkout's code, whatever else is installed.

    needed = ("torch", "lightning", "hydra", "cv2", "pydantic", "platformdirs")
    missing = [name for name in needed if not find_spec(name)]
    if missing or not (3, 11) <= sys.version_info < (3, 14):
        fault = f"lacks {', '.join(missing)}" if missing else "is not supported"
        print(
            f"error: Python {sys.version.split()[0]} at {sys.executable} {fault}.\n"
            f"With Python 3.11 to 3.13, run this in {here}:\n\n"
            "    python -m pip install -c constraints.txt -e .\n",
            file=sys.stderr,
        )
        sys.exit(2)

    from stoker.cli import main

    sys.exit(main(here / "conf"))
