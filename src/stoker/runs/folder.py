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
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from stoker import __version__
from stoker.core.console import log, own_command
from stoker.core.errors import UserError, some_of
from stoker.core.host import usable_cores
from stoker.core.install import origin
from stoker.core.paths import (
    PLACE_KEYS,
    absolute,
    is_url,
    refuse_inside_data,
    write_text,
)
from stoker.core.project import current_project
from stoker.core.secrets import cleaned, hidden
from stoker.runs.config.overrides import as_typed, escaped, to_plain

FORMAT_VERSION = 1
_DATA_PATHS = [key.removeprefix("data.") for key in PLACE_KEYS if key.startswith("data.")]
# The keys under `data` whose paths are made absolute when a config is stored.
ABSOLUTE_KEYS = (*_DATA_PATHS, "class_file", "cache_dir")
# Every file that a task may overwrite in its folder. Logs are only appended to.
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
    """Create and lock the folder that the user chose, or else a new folder under `runs`."""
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
            # If a generated name exists, another run started in the same second. Try the next
            # number.
            if chosen or not numbered.is_dir():
                raise UserError(
                    f"The run folder {folder} cannot be made: {error.strerror}. "
                    "Choose another with run_dir=PATH."
                ) from error
    with in_use(numbered):
        # Another run may have used the folder while this run waited for the lock.
        refuse_if_taken(numbered)
        yield numbered


def refuse_if_taken_from_run(folder: Path, cfg: DictConfig) -> None:
    """Raise a `UserError` if a new run in this folder could overwrite anything of value.

    The folder may contain a run that left no checkpoint or result, or files that no run writes.
    """
    if any(folder.glob("*/job.json")):
        raise UserError(f"{folder} already holds a sweep. Choose another run_dir.")
    status = read_result(folder).get("status")
    # The run may have been killed between its first best.ckpt and its first last.ckpt.
    starts_over = cfg.resume == "auto" and status in ("running", "failed", "stopped")
    if holds_run(folder) and (not starts_over or last_checkpoint(folder).exists()):
        raise UserError(
            f"{folder} already holds a run. Choose another run_dir, or pass resume=auto."
        )
    if "starts" not in read_json(folder / "provenance.json"):
        _refuse_to_overwrite(folder, [*_RUN_FILES, f"{cfg.task.get('name', 'config')}.yaml"])


def refuse_if_taken_from_sweep(folder: Path) -> None:
    """Raise a `UserError` if a sweep in this folder could overwrite anything of value.

    The folder may contain an earlier sweep, which is continued, or files that no sweep writes.
    """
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
    """Lock the folder against a second run.

    This waits for the lock, because the workers of a killed run release it within seconds.
    """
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
    """Return the config as plain values, with secrets masked and data paths made absolute."""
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
    """Return the path of the checkpoint that a run resumes from."""
    return folder / "checkpoints" / "last.ckpt"


def checkpoint_in(place: Path) -> Path:
    """Return the best checkpoint of a run folder, or `place` itself if it is not a folder."""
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
    """Return True if the folder contains a checkpoint or a finished result."""
    return any(folder.glob("checkpoints/*.ckpt")) or read_result(folder).get("status") == "finished"


def finished_jobs(folder: Path) -> list[Path]:
    """Return the folders of the finished jobs of the sweep in `folder`.

    Jobs that were not part of the sweep's latest command are left out.
    """
    with suppress(OSError, ValueError):
        token = (folder / ".sweep").read_text("utf-8")
        jobs = {path.parent: read_json(path) for path in folder.glob("*/job.json")}
        # A sweep of the first release has an empty token, so all its jobs count.
        current = [
            path for path, job in jobs.items() if job.get("sweep") == (token or job.get("sweep"))
        ]
        finished = (path for path in current if read_result(path).get("status") == "finished")
        return sorted(finished, key=lambda path: (len(path.name), path.name))
    return []


def refuse_inside_own_data(key: str, folder: Path, cfg: DictConfig) -> None:
    """Raise a `UserError` if writing to `folder` would put files among the config's data."""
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
    """Return the JSON object in a file, or an empty dict if the file is missing or has none."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def read_result(folder: Path) -> dict[str, Any]:
    """Return the contents of a run's `result.json`, or an empty dict."""
    return read_json(folder / "result.json")


def save_result(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    """Write `result.json`, and return its contents as they would be read back."""
    result = result | ({"error": hidden(result["error"])} if "error" in result else {})
    text = json.dumps({"format_version": FORMAT_VERSION, **_finite(result)}, indent=2)
    write_text(folder / "result.json", f"{text}\n")
    return json.loads(text)


def save_finished(folder: Path, result: dict[str, Any]) -> None:
    """Write `result.json` with the status "finished".

    A task calls this before it writes reports, so that a failing report cannot lose the result.
    """
    save_result(folder, {"status": "finished", **result})


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, because JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def record_start(cfg: DictConfig, folder: Path) -> None:
    """Add this start of the run to `provenance.json`."""
    path = folder / "provenance.json"
    earlier = read_json(path).get("starts", [])
    place = f"{'resume' if last_checkpoint(folder).exists() else 'run_dir'}={folder}"
    root = current_project().root
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": own_command([*map(as_typed, storable(cfg)["overrides"]), place]),
        "folder": os.getcwd(),
        "git": _checkout(root if (root / "src").is_dir() else Path()),
        "stoker_version": __version__,
        "installed_from": origin().get("vcs_info", {}).get("commit_id"),
        "host": _host(),
        "packages": _packages(),
    }
    record = {"format_version": FORMAT_VERSION, "starts": [*earlier, start]}
    write_text(path, f"{json.dumps(record, indent=2, ensure_ascii=False)}\n")


def _checkout(folder: Path) -> dict[str, Any] | None:
    """Return the git commit and the changed files, or None without git, repository or commit."""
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


def _host() -> dict[str, Any]:
    gpus = []
    # This fails if there is no NVIDIA driver.
    with suppress(Exception):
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
    """Return the versions of the installed packages, from the names of their `.dist-info` folders.

    Opening every package's metadata would take half a second.
    """
    found = (info for folder in reversed(sys.path) for info in Path(folder).glob("*-*.dist-info"))
    versions = {name.lower(): v for name, _, v in (info.stem.rpartition("-") for info in found)}
    return dict(sorted(versions.items()))
