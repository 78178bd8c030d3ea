"""What every task gets: a run folder with its config, log and `result.json`."""

import json
import math
import time
from itertools import count
from pathlib import Path
from typing import Any

from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from stoker.config.check import check_config
from stoker.console import log, log_to_console, log_to_file
from stoker.errors import UserError
from stoker.paths import absolute, refuse_inside_data

FORMAT_VERSION = 1


def run_task(cfg: DictConfig, run_dir: str | None = None) -> dict[str, Any]:
    """Run `cfg.task` and return its result. A sweep gives each job a `run_dir` of its own."""
    log_to_console()
    check_config(cfg)
    folder = claim_folder(run_dir or cfg.run_dir, cfg)
    cfg.run_dir = str(folder).replace("${", r"\${")
    OmegaConf.save(cfg, folder / "config.yaml", resolve=True)
    with log_to_file(folder / "run.log"):
        try:
            result = get_method(cfg.task._target_)(cfg, folder)
        except BaseException as error:
            log.debug("The run ended early.", exc_info=error)
            status = "failed" if isinstance(error, Exception) else "stopped"
            _save_result(folder, {"status": status, "error": str(error)})
            raise
    return _save_result(folder, {"status": "finished", **result})


def claim_folder(chosen: str | None, cfg: DictConfig) -> Path:
    """Make the folder that the user chose, or else a new one under `runs`."""
    folder = absolute(chosen or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}")
    data = [cfg.data.get(key) for key in ("root", "train", "val", "test", "image_dir")]
    refuse_inside_data("run_dir", folder, (path for path in data if isinstance(path, str)))
    if chosen and [*folder.glob("checkpoints/*.ckpt"), *folder.glob("[0-9]*/checkpoints/*.ckpt")]:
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


def _save_result(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps({"format_version": FORMAT_VERSION, **_finite(result)}, indent=2)
    (folder / "result.json").write_text(text + "\n", encoding="utf-8")
    return json.loads(text)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a metric that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
