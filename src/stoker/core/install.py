"""Where the engine is installed, where it came from, and how to install its extras."""

import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

ENGINE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = not (ENGINE / "template").is_dir()
# The repository's root. A wheel has the files of that root that a starter needs in `template`.
TEMPLATE = ENGINE.parents[1] if IS_CHECKOUT else ENGINE / "template"


def install_command(extra: str) -> str:
    """Return the command that installs one of the engine's extras, such as "hdf5".

    The command names the extra's packages, so it works in any folder. It never names `stoker`,
    because that name on a package index may belong to someone else.
    """
    try:
        project = tomllib.loads((TEMPLATE / "pyproject.toml").read_text("utf-8-sig"))["project"]
        requirements = project["optional-dependencies"][extra]
    except (OSError, KeyError):
        # The engine's folder was copied out of its repository.
        return f'python -m pip install "PATH_TO_STOKER[{extra}]"'
    quoted = (f'"{requirement.partition(";")[0]}"' for requirement in requirements)
    return f"python -m pip install {' '.join(quoted)}"


def origin() -> dict[str, Any]:
    """Return the installer's record of the engine's source, or {} if there is no record.

    The record is `direct_url.json`, which pip and uv write for a git URL, a wheel or a folder.
    """
    for path in ENGINE.parent.glob("stoker-*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
    return {}
