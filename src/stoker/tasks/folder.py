"""The run folder: claiming one, and its `config.yaml` and `result.json`."""

import copy
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from stoker.config.plain import escaped, to_plain
from stoker.console import log
from stoker.errors import UserError
from stoker.paths import absolute, refuse_inside_data, write_whole

FORMAT_VERSION = 1
_DATA_PATHS = ("root", "train", "val", "test", "image_dir")


def claim_folder(chosen: str | None, cfg: DictConfig, *, reuse: bool = False) -> Path:
    """Make the folder that the user chose, or else a new one under `runs`."""
    folder = absolute(chosen or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}")
    refuse_inside_own_data("run_dir", folder, cfg)
    if chosen and not reuse and (holds_run(folder) or any(map(holds_run, folder.glob("[0-9]*")))):
        raise UserError(
            f"{folder} already holds a run. Choose another run_dir, or pass resume=auto."
        )
    for attempt in count(1):
        numbered = folder if attempt == 1 else folder.with_name(f"{folder.name}_{attempt}")
        try:
            numbered.mkdir(parents=True, exist_ok=bool(chosen))
            break
        except OSError as error:
            if chosen or not numbered.is_dir():  # Otherwise another run started in this second.
                raise UserError(
                    f"The run folder {folder} cannot be made: {error.strerror}. "
                    "Choose another with run_dir=PATH."
                ) from error
    return numbered


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keep a second run out of the folder. A killed run's workers let go within seconds."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=15)
    except Timeout as error:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another.") from error
    except (OSError, NotImplementedError):
        log.debug("This file system has no locks.")
    try:
        yield
    finally:
        lock.release()


def storable(cfg: DictConfig) -> dict[str, Any]:
    """The config as plain values, whose paths hold from any folder."""
    cfg = copy.deepcopy(cfg)
    for name in (*_DATA_PATHS, "class_file", "cache_dir"):
        text = cfg.data.get(name)
        if isinstance(text, str) and (os.path.exists(absolute(text)) or re.search(r"[*?{]", text)):
            cfg.data[name] = escaped(str(absolute(text)))
    return to_plain(cfg)


def save_config(cfg: DictConfig, folder: Path) -> None:
    with write_whole(folder / "config.yaml") as file:
        file.write(yaml.safe_dump(storable(cfg), sort_keys=False, allow_unicode=True).encode())


def holds_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.ckpt")) or read_result(folder).get("status") == "finished"


def refuse_inside_own_data(key: str, folder: Path, cfg: DictConfig) -> None:
    data = [cfg.data.get(name) for name in _DATA_PATHS] + [cfg.get("input")]
    refuse_inside_data(key, folder, (path for path in data if isinstance(path, str)))


def read_result(folder: Path) -> dict[str, Any]:
    """Empty if there is none."""
    with suppress(OSError, ValueError):
        return json.loads((folder / "result.json").read_bytes())
    return {}


def save_result(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps({"format_version": FORMAT_VERSION, **_finite(result)}, indent=2)
    with write_whole(folder / "result.json") as file:
        file.write(f"{text}\n".encode())
    return json.loads(text)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a metric that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
