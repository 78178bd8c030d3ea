"""A build hook that puts the files which `stoker new` copies into the wheel."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TemplateHook(BuildHookInterface):
    """Adds the files that `starter.toml` lists to the wheel, under `stoker/template`."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install reads these files from the checkout.
        if version == "editable":
            return
        root = Path(self.root)
        parts = tomllib.loads((root / "starter.toml").read_text("utf-8-sig")).values()
        # Patterns that start with `%` match nothing here. The wheel has that package already.
        listed = [pattern for part in parts for pattern in part["files"]]
        for pattern in ["pyproject.toml", "starter.toml", "conf/**/*.yaml", *listed]:
            for path in root.glob(pattern):
                target = f"stoker/template/{path.relative_to(root).as_posix()}"
                build_data["force_include"][str(path)] = target
