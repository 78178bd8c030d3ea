"""A sweep: one folder and one process a job, and at the end one table."""

import hashlib
import json
import random
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from stoker.config.overrides import key_of
from stoker.config.plain import escaped, to_plain
from stoker.console import log, log_to_console, log_to_file
from stoker.reports.ranking import Job, is_loader_key
from stoker.tasks.children import run_children
from stoker.tasks.folder import read_result, save_result
from stoker.writing import write_text

FORMAT_VERSION = 1
WARM_UP_SECONDS = 60


@dataclass
class Sweep:
    """Hydra's launchers may send this to other processes, which then share only its folder."""

    folder: Path
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells this command's jobs.
    waiting: list[Path] = field(default_factory=list)

    def add(self, cfg: DictConfig, number: int, overrides: list[str], run_now: bool) -> None:
        log_to_console()
        cfg.run_dir = None
        key = _digest(_resolved(cfg) | {"overrides": None})  # What it is, however it was typed.
        with FileLock(self.folder / ".jobs.lock"):
            folder = self._folder_for(key, number)
            folder.mkdir(exist_ok=True)
            cfg.run_dir = escaped(str(folder))
            job = {"format_version": FORMAT_VERSION, "key": key, "sweep": self.token}
            job |= {"number": number, "overrides": overrides, "config": _resolved(cfg)}
            write_text(folder / "job.json", json.dumps(job, indent=2))
        if run_now:
            self._run(folder)
        else:
            self.waiting.append(folder)

    def run_waiting(self) -> None:
        # In a mixed order, a host that warms up or slows down favours no swept value.
        random.Random(0).shuffle(self.waiting)
        for folder in self.waiting:
            self._run(folder)

    def jobs(self) -> list[Job]:
        found = [(job, path) for path, job in self._all().items() if job["sweep"] == self.token]
        return [
            Job(path.name, job["overrides"], read_result(path) or {"status": "not run"})
            for job, path in sorted(found, key=lambda item: item[0]["number"])
        ]

    def _run(self, folder: Path) -> None:
        job = json.loads((folder / "job.json").read_bytes())
        finished = read_result(folder).get("status") == "finished"
        shown = " ".join(item for item in job["overrides"] if _is_choice(item))
        log.info(f"\njob {folder.name}: {shown}" + " (finished earlier)" * finished)
        if finished:
            return
        config = job["config"]
        if "unresolved" in config:
            return _note_failure(folder, "failed", config["unresolved"])
        (folder / "result.json").unlink(missing_ok=True)
        compares_speed = "seconds" in config["task"] or any(
            is_loader_key(key_of(override)) for override in job["overrides"]
        )
        if compares_speed:
            self._warm_up(folder, config)
        status = run_children([folder / "job.json", "job"], [{}])
        if status and read_result(folder).get("status", "running") == "running":
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            _note_failure(folder, "killed", f"The job ended with {cause}. Memory may have run out.")

    def _warm_up(self, folder: Path, config: dict[str, Any]) -> None:
        """Or the first job would read its files from the disk, and the later ones from RAM."""
        mark = self.folder / f".warm-{_digest(config['data'])}"
        with FileLock(f"{mark}.lock"):
            if not mark.exists() or mark.read_text(encoding="ascii") != self.token:
                mark.write_text(self.token, encoding="ascii")
                run_children([folder / "job.json", "warm"], [{}])

    def _folder_for(self, key: str, number: int) -> Path:
        """Where this job ran before, whatever its number was then, or else a free folder."""
        for folder, job in self._all().items():
            if job["key"] == key and job["sweep"] != self.token:
                return folder
        return next(f for n in count(number) if not any((f := self.folder / str(n)).glob("*")))

    def _all(self) -> dict[Path, dict[str, Any]]:
        found = {}
        for path in sorted(self.folder.glob("*/job.json")):
            with suppress(ValueError):  # A kill may have cut it off.
                found[path.parent] = json.loads(path.read_bytes())
        return found


def warm_up(cfg: DictConfig) -> None:
    """Read a first epoch's data, so that the OS holds it. The job itself reports any mistake."""
    from stoker.tasks.parts import make_datamodule

    log.disabled = True
    with suppress(Exception), closing(make_datamodule(cfg)) as data:
        limit, deadline = cfg.trainer.limit_train_batches, time.monotonic() + WARM_UP_SECONDS
        for done, _ in enumerate(data.train_dataloader(), 1):
            if (isinstance(limit, int) and done >= limit) or time.monotonic() > deadline:
                break


def _resolved(cfg: DictConfig) -> dict[str, Any]:
    try:
        return to_plain(cfg)
    except OmegaConfBaseException as error:
        return {"unresolved": f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}."}


def _is_choice(override: str) -> bool:
    return override.partition("=")[0] not in ("run_dir", "sweep")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _note_failure(folder: Path, status: str, message: str) -> None:
    with log_to_file(folder / "run.log"):
        log.error(message)
    save_result(folder, {"status": status, "error": message})
