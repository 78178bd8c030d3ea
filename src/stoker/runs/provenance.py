"""`provenance.json`: the command, code, packages and host of each start of a run."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig

from stoker.config.overrides import as_typed
from stoker.console import own_command
from stoker.loading.host import usable_cores
from stoker.paths import write_text
from stoker.project import CONF, NAME
from stoker.runs.folder import last_checkpoint, read_json, storable

FORMAT_VERSION = 1


def record_start(cfg: DictConfig, folder: Path) -> None:
    """Add this start of the run to `provenance.json`."""
    path = folder / "provenance.json"
    earlier = read_json(path).get("starts", [])
    place = f"{'resume' if last_checkpoint(folder).exists() else 'run_dir'}={folder}"
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": own_command([*map(as_typed, storable(cfg)["overrides"]), place]),
        "folder": os.getcwd(),
        "git": _checkout(CONF.parent if (CONF.parent / "train.py").exists() else Path()),
        "installed_from": _installed_from(),
        "host": _host(),
        "packages": _packages(),
    }
    record = {"format_version": FORMAT_VERSION, "starts": [*earlier, start]}
    write_text(path, f"{json.dumps(record, indent=2, ensure_ascii=False)}\n")


def _checkout(folder: Path) -> dict[str, Any] | None:
    """None with no git, no repository or no commit."""
    options = ["--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false"]
    status = ["status", "--porcelain=v2", "--branch", "--untracked-files=no", "--no-renames"]
    with suppress(OSError, subprocess.SubprocessError):
        ran = subprocess.run(
            ["git", *options, *status], cwd=folder, capture_output=True, timeout=10
        )
        lines = ran.stdout.decode(errors="replace").splitlines()
        if commit := re.match(r"# branch\.oid ([0-9a-f]+)", lines[0] if lines else ""):
            changed = [line.split(" ", 8)[-1] for line in lines if not line.startswith("#")]
            return {"commit": commit[1], "changed_files": changed}
    return None


def _installed_from() -> str | None:
    """The commit, if pip installed this code from a git URL."""
    place = str(Path(__file__).parents[2])
    for distribution in metadata.distributions(name=NAME, path=[place]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _host() -> dict[str, Any]:
    gpus = []
    with suppress(Exception):  # There is no NVIDIA driver.
        import pynvml

        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
    return {
        "name": platform.node(),
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": gpus,
    }


def _packages() -> dict[str, str]:
    """From the names of their folders. To open each package's metadata takes half a second."""
    found = (info for folder in reversed(sys.path) for info in Path(folder).glob("*-*.dist-info"))
    versions = {name.lower(): v for name, _, v in (info.stem.rpartition("-") for info in found)}
    return dict(sorted(versions.items()))
