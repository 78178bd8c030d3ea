"""A preset of `conf/loader`, read without Hydra."""

from pathlib import Path
from typing import Any

import yaml

from stoker.errors import UserError, did_you_mean
from stoker.loading.settings import LoaderRequest, Preferences
from stoker.project import CONF


def preset_named(name: str) -> LoaderRequest:
    """One of the project's, or one that `task=tune` wrote into the current folder."""
    folders = (Path("conf/loader"), CONF / "loader")  # The later one wins, as it does in a run.
    files = {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}

    def keys_of(name: str) -> dict[str, Any]:
        if name not in files:
            raise UserError(
                f"There is no preset {name!r}.{did_you_mean(name, files)} "
                f"The presets are {', '.join(files)}."
            )
        keys, merged = yaml.safe_load(files[name].read_text("utf-8-sig")), dict[str, Any]()
        bases = [base for base in keys.pop("defaults", ()) if base != "_self_"]
        for layer in (*map(keys_of, bases), keys):
            merged |= layer | {"prefer": merged.get("prefer", {}) | layer.get("prefer", {})}
        return merged

    keys = keys_of(name)
    for node in (keys, keys["prefer"]):
        node.pop("_target_", None)
    return LoaderRequest(prefer=Preferences(**keys.pop("prefer")), **keys)
