"""The run folder: claiming one, and its `result.json`."""

import json
import math
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from stoker.errors import UserError
from stoker.paths import absolute, refuse_inside_data, write_whole

FORMAT_VERSION = 1


def claim_folder(chosen: str | None, cfg: DictConfig, *, reuse: bool = False) -> Path:
    """Make the folder that the user chose, or else a new one under `runs`."""
    folder = absolute(chosen or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}")
    refuse_inside_own_data("run_dir", folder, cfg)
    if chosen and not reuse and (holds_run(folder) or any(map(holds_run, folder.glob("[0-9]*")))):
        raise UserError(f"{folder} already holds a run. Choose another run_dir, or remove it.")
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


def holds_run(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.ckpt")) or read_result(folder).get("status") == "finished"


def refuse_inside_own_data(key: str, folder: Path, cfg: DictConfig) -> None:
    data = [cfg.data.get(name) for name in ("root", "train", "val", "test", "image_dir")]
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
