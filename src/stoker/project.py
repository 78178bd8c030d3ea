"""What the engine knows of the project that it serves: its config folder and its names."""

import tomllib
from pathlib import Path

_ENGINE = Path(__file__).resolve().parent
# A wheel carries the folder inside the engine, and a checkout has it beside `src`.
CONF = _ENGINE / "conf" if (_ENGINE / "conf").is_dir() else _ENGINE.parents[1] / "conf"

_FILE = CONF / "project.toml"  # The loaders also work in an engine that was copied without it.
_NAMES = tomllib.loads(_FILE.read_text("utf-8-sig")) if _FILE.exists() else {}
PACKAGE: str = _NAMES.get("package", "stoker_project")
NAME: str = _NAMES.get("name", "stoker")
CACHE_VARIABLE = f"{NAME.upper()}_CACHE"
