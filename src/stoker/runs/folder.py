"""The run folder: claiming it, and its `config.yaml`, `result.json` and `provenance.json`."""

import copy
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from stoker.core.console import log, own_command
from stoker.core.errors import UserError, some_of
from stoker.core.host import usable_cores
from stoker.core.paths import (
    CONF,
    NAME,
    PLACE_KEYS,
    absolute,
    is_url,
    refuse_inside_data,
    write_text,
)
from stoker.core.secrets import cleaned, hidden
from stoker.runs.config.overrides import as_typed, escaped, to_plain

FORMAT_VERSION = 1
_DATA_PATHS = [key.removeprefix("data.") for key in PLACE_KEYS if key.startswith("data.")]
ABSOLUTE_KEYS = (*_DATA_PATHS, "class_file", "cache_dir")  # Of `data`, once a config is stored.
# All that a task may replace in its folder. Logs are only added to.
_RUN_FILES = """config.yaml provenance.json result.json metrics.csv metrics-new.csv curves.png
    classes.csv class_counts.png confusion.csv confusion.png mistakes.csv predictions.csv
    predictions.npz batches.png left_out.csv report.html values.csv values.png held_out.csv
    submission.csv lr_find.csv lr_find.png model.onnx model.onnx.data model.safetensors model.json
    tokenizer.json predict.py preprocess.py features.py huggingface predictions predictions.json
    predictions.conll""".split()  # noqa: SIM905
_SWEEP_FILES: tuple[str, ...] = (
    "multirun.yaml",
    "sweep.csv",
    "sweep.png",
    "search.json",
    "report.html",
)
_SWEEP_FILES += ("out_of_fold.csv", "suspects.csv")
LOCK_WAIT_S = 15


@contextmanager
def claimed(
    chosen: str | None, cfg: DictConfig, refuse_if_taken: Callable[[Path], None]
) -> Iterator[Path]:
    """Make and hold the folder that the user chose, or else a new one under `runs`."""
    folder = absolute(chosen or f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}")
    refuse_inside_own_data("run_dir", folder, cfg)
    if chosen:
        refuse_if_taken(folder)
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
    with in_use(numbered):
        refuse_if_taken(numbered)  # Another run may have used it while this one waited.
        yield numbered


def refuse_if_taken_from_run(folder: Path, cfg: DictConfig) -> None:
    """A new run may follow one that left nothing to keep, or join files that it never writes."""
    if any(folder.glob("*/job.json")):
        raise UserError(f"{folder} already holds a sweep. Choose another run_dir.")
    status = read_result(folder).get("status")
    # A kill may have come between the first best.ckpt and the first last.ckpt.
    starts_over = cfg.resume == "auto" and status in ("running", "failed", "stopped")
    if holds_run(folder) and (not starts_over or last_checkpoint(folder).exists()):
        raise UserError(
            f"{folder} already holds a run. Choose another run_dir, or pass resume=auto."
        )
    if "starts" not in read_json(folder / "provenance.json"):
        _refuse_to_overwrite(folder, [*_RUN_FILES, f"{cfg.task.get('name', 'config')}.yaml"])


def refuse_if_taken_from_sweep(folder: Path) -> None:
    """A sweep may go on in its own folder, or join files that it never writes."""
    if holds_run(folder):
        raise UserError(f"{folder} already holds a run. Choose another run_dir for the sweep.")
    if not (folder / ".sweep").exists() and not any(folder.glob("*/job.json")):
        _refuse_to_overwrite(folder, _SWEEP_FILES)


def _refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    if found := sorted({name for name in names if os.path.lexists(folder / name)}):
        raise UserError(
            f"{folder} holds {some_of(found)}, which no run of this project wrote and this one "
            "could overwrite. Choose another run_dir."
        )


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keep a second run out of the folder. A killed run's workers let go within seconds."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=LOCK_WAIT_S)
    except Timeout as error:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another.") from error
    except (OSError, NotImplementedError):
        log.debug("This file system has no locks.")
    try:
        yield
    finally:
        lock.release()


def storable(cfg: DictConfig) -> dict[str, Any]:
    """The config as plain values, with no secret, and with paths that hold from any folder."""
    cfg = copy.deepcopy(cfg)
    for name in ABSOLUTE_KEYS:
        text = cfg.data.get(name)
        is_path = isinstance(text, str) and not is_url(text)
        if is_path and (os.path.exists(absolute(text)) or re.search(r"[*?{]", text)):
            cfg.data[name] = escaped(str(absolute(text)))
    return cleaned(to_plain(cfg))


def save_config(cfg: DictConfig, folder: Path) -> None:
    """Write `config.yaml`."""
    text = yaml.safe_dump(storable(cfg), sort_keys=False, allow_unicode=True)
    write_text(folder / "config.yaml", text)


def last_checkpoint(folder: Path) -> Path:
    """Where a run keeps the checkpoint that it resumes from."""
    return folder / "checkpoints" / "last.ckpt"


def checkpoint_in(place: Path) -> Path:
    """A run folder's best checkpoint, or the file that is named."""
    if not place.is_dir():
        return place
    for name in ("best.ckpt", "last.ckpt"):
        for path in (place / "checkpoints" / name, place / name):
            if path.exists():
                return path
    if jobs := finished_jobs(place):
        raise UserError(
            f"{place} is a sweep, and only task=predict averages its models. Name one of its "
            f"jobs, such as {jobs[0]}."
        )
    raise UserError(f"{place} holds no checkpoint. Name a run folder, or a .ckpt file.")


def holds_run(folder: Path) -> bool:
    """Whether a folder has a checkpoint or a finished result."""
    return any(folder.glob("checkpoints/*.ckpt")) or read_result(folder).get("status") == "finished"


def finished_jobs(folder: Path) -> list[Path]:
    """Those of the sweep that last ran in a folder. Jobs that it no longer has are left out."""
    with suppress(OSError, ValueError):
        token = (folder / ".sweep").read_text("utf-8")
        jobs = {path.parent: read_json(path) for path in folder.glob("*/job.json")}
        # The first release did not note which command was the last.
        current = [
            path for path, job in jobs.items() if job.get("sweep") == (token or job.get("sweep"))
        ]
        finished = (path for path in current if read_result(path).get("status") == "finished")
        return sorted(finished, key=lambda path: (len(path.name), path.name))
    return []


def refuse_inside_own_data(key: str, folder: Path, cfg: DictConfig) -> None:
    """Refuse to write among the data that the config names."""
    data = [cfg.data.get(name) for name in _DATA_PATHS] + [cfg.get("input"), cfg.task.get("like")]
    paths = [path for path in data if isinstance(path, str)]
    refuse_inside_data(key, folder, paths)
    for path in map(absolute, paths):
        is_file = path.is_file() or re.search(r"[*?{]", path.name)
        if is_file and path.parent.resolve() == folder.resolve():
            raise UserError(
                f"{folder} holds the data, {path.name}, so nothing is written into it. "
                f"Set {key} to another folder."
            )


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file, or if it holds no JSON object."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def read_result(folder: Path) -> dict[str, Any]:
    """A run's `result.json`, or an empty dict."""
    return read_json(folder / "result.json")


def save_result(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    """Write `result.json`, and return it as it would be read."""
    result = result | ({"error": hidden(result["error"])} if "error" in result else {})
    text = json.dumps({"format_version": FORMAT_VERSION, **_finite(result)}, indent=2)
    write_text(folder / "result.json", f"{text}\n")
    return json.loads(text)


def save_finished(folder: Path, result: dict[str, Any]) -> None:
    """A task calls this before it writes reports, so that nothing in them can cost its result."""
    save_result(folder, {"status": "finished", **result})


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a metric that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
