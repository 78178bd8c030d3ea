"""The parts of the example project, as `starter.toml` at the repository's root lists them."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker.core.errors import UserError, did_you_mean
from stoker.core.install import ENGINE, TEMPLATE
from stoker.core.project import EXAMPLE_PACKAGE

_LIST = TEMPLATE / "starter.toml"


def optional_parts() -> dict[str, str]:
    """Return the name and the description of each part that a user can choose."""
    return {name: part["about"] for name, part in _parts().items() if "about" in part}


def chosen_parts(typed: Iterable[str]) -> list[str]:
    """Return the part names in `typed`, whose items may be comma-separated lists."""
    known = optional_parts()
    names = [name for item in typed for name in item.replace(",", " ").split()]
    for name in names:
        if name not in known:
            raise UserError(
                f"There is no part {name!r}.{did_you_mean(name, known)} The parts are "
                f"{', '.join(known)}. Image classification is always included."
            )
    return names


def files_of(names: Iterable[str]) -> dict[str, Path]:
    """Return the files of these parts and of the parts that they need.

    Each key is a path from the repository's root, and its value is the file's location.
    """
    parts, files = _parts(), dict[str, Path]()
    for name in names:
        files |= files_of(parts[name].get("needs", ()))
        for pattern in parts[name]["files"]:
            # The package is beside the engine, both in a checkout and in a wheel.
            folder, prefix = (ENGINE.parent, "src/") if pattern[0] == "%" else (TEMPLATE, "")
            for path in sorted(folder.glob(pattern.replace("%", EXAMPLE_PACKAGE))):
                if path.is_file() and (path.name[0] != "." or path.name == pattern):
                    files[prefix + path.relative_to(folder).as_posix()] = path
    return files


def hint_for_option(group: str, option: str) -> str:
    """Return a sentence that says how to add the part with this config option, or ""."""
    path = f"conf/{group}/{option}.yaml"
    known = {} if _missing_sources() else optional_parts()
    if not (parts := [name for name in known if path in files_of([name])]):
        return ""
    smallest = min(parts, key=lambda name: len(files_of([name])))
    return f" To add it to this project, run: stoker add {smallest}"


def _missing_sources() -> list[Path]:
    return [path for path in (_LIST, ENGINE.parent / EXAMPLE_PACKAGE) if not path.exists()]


def _parts() -> dict[str, dict[str, Any]]:
    if missing := _missing_sources():
        raise UserError(
            f"{missing[0]} does not exist, so this copy of the engine cannot write a starter. "
            "Install Stoker from its repository, as in: python -m pip install PATH_TO_STOKER"
        )
    return tomllib.loads(_LIST.read_text("utf-8-sig"))
