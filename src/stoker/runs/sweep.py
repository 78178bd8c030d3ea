"""Run a sweep, with one folder and one process for each job."""

import json
import math
import random
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from stoker.core.console import log, log_to_console, log_to_file
from stoker.core.hashing import hash_of
from stoker.core.paths import write_text
from stoker.core.secrets import cleaned
from stoker.reports.ranking import Job, is_loader_key
from stoker.runs.children import handed_over, run_children
from stoker.runs.config.overrides import key_of, leaves, on_top_of, to_plain
from stoker.runs.folder import last_checkpoint, read_json, read_result, save_result
from stoker.runs.job_processes import JobProcesses
from stoker.runs.sweep_state import ANSWER, has_same_data, has_same_start, start_of
from stoker.upgrade import configs_of_job, is_set, upgraded

FORMAT_VERSION = 2
_OUTDATED = "outdated"
_NOT_RUN = {"status": "not run"}


@dataclass
class Sweep:
    """The jobs of a sweep, recorded in the sweep's folder.

    Hydra's launchers may copy this object to other processes, which then share only the folder.
    """

    folder: Path
    # Identifies the jobs of this command, as opposed to earlier jobs in the same folder.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    waiting: list[Path] = field(default_factory=list)
    # Runs the jobs when no Hydra launcher does.
    _processes: JobProcesses | None = None
    # Each job's config by folder, with its secrets not masked.
    _configs: dict[Path, dict[str, Any]] = field(default_factory=dict)

    def add(
        self, cfg: DictConfig, number: int, overrides: list[str], run_now: bool
    ) -> float | None:
        """Add a job, and either run it now or queue it for `run_waiting`.

        With `run_now`, this returns the job's monitored metric, which is NaN if the job failed.
        """
        log_to_console()
        cfg.run_dir = None
        config = _resolved(cfg)
        job = {"format_version": FORMAT_VERSION, "key": _key(config), "sweep": self.token}
        job |= {"number": number, "overrides": overrides, "start": start_of(config)}
        folder = self._place(job | {"config": config})
        if not run_now:
            self.waiting.append(folder)
            return None
        folder = self._run(folder)
        result = _result(folder, read_json(folder / "job.json"))
        value = result["monitor"]["value"] if "monitor" in result else None
        value = (
            result.get("speed", {}).get("samples_per_s")
            if "seconds" in config.get("task", {})
            else value
        )
        return math.nan if value is None else value

    def begin(self) -> None:
        """Mark the folder as a sweep folder, even if no job ever starts."""
        if not (self.folder / ".sweep").exists():
            write_text(self.folder / ".sweep", "")

    @contextmanager
    def in_this_process(self) -> Iterator[None]:
        """Start the block's jobs from this process, so that they can share its imports."""
        with closing(JobProcesses()) as self._processes:
            yield

    def run_again(self, job: Job, change: str, value: Any) -> None:
        """Resume a finished job, with one `trainer` key changed."""
        folder = self.folder / job.name
        config = self._configs[folder]
        config["trainer"][change] = value
        config["overrides"] = on_top_of(
            config["overrides"], [f"trainer.{change}={json.dumps(value)}"]
        )
        self._child(folder, "job")

    def run_waiting(self) -> None:
        # Shuffle the jobs, so that a host that warms up or slows down favours no swept value.
        random.Random(0).shuffle(self.waiting)
        while self.waiting:
            self._run(self.waiting[0])
            del self.waiting[0]

    def jobs(self) -> list[Job]:
        found = [(job, path) for path, job in self._all().items() if job["sweep"] == self.token]
        return [
            Job(path.name, job["overrides"], _result(path, job))
            for job, path in sorted(found, key=lambda item: item[0]["number"])
        ]

    def _run(self, folder: Path) -> Path:
        """Run a job unless it has finished on the same data, and return its result's folder.

        If the data has changed, the job starts over in a new folder.
        """
        job, result = read_json(folder / "job.json"), read_result(folder)
        shown = " ".join(item for item in job["overrides"] if _is_choice(item))
        config, is_finished = self._configs[folder], result.get("status") == "finished"
        # A job that scores or predicts is quick, and its input is not `data`, so it always runs.
        has_own_data = not config.get("checkpoint") or config["task"].get("trains")
        if has_own_data and (is_finished or last_checkpoint(folder).exists()):
            before = result.get("data", {})
            now = self._once(folder, "describe", [config["data"], config["seed"], before])
            if "counts" not in now:
                cause = now.get("error", "The process that read it ended early.")
                log.error(f"Job {folder.name} is kept, but its data cannot be read. {cause}")
                _save(folder, job | {"error": cause})
                return folder
            if not has_same_data(folder, before, now):
                log.warning(f"Job {folder.name} ran on other data, so it is run anew.")
                _save(folder, job | {"key": _OUTDATED, "sweep": None})
                folder = self._place(job | {"config": config})
            elif is_finished:
                log.info(f"\njob {folder.name}: {shown} (finished earlier)")
                return folder
        log.info(f"\njob {folder.name}: {shown}")
        if "unresolved" in config:
            _note_failure(folder, "failed", config["unresolved"])
            return folder
        save_result(folder, {"status": "running", **_data_of(folder)})
        compares_speed = "seconds" in config["task"] or any(
            is_loader_key(key_of(override)) for override in job["overrides"]
        )
        if compares_speed:
            self._warm_up(folder, config)
        status = self._child(folder, "job")
        if status and read_result(folder).get("status", "running") == "running":
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            _note_failure(folder, "killed", f"The job ended with {cause}. Memory may have run out.")
        return folder

    def _child(self, folder: Path, role: str) -> int:
        with handed_over(self._configs[folder]) as file:
            if self._processes is None:
                return run_children([file, role], [{}])
            return self._processes.run([file, role], len(self.waiting) + (role != "job"))

    def _warm_up(self, folder: Path, config: dict[str, Any]) -> None:
        """Read the data once, so that the first job's files come from RAM like later jobs'."""
        self._once(folder, "warm", config["data"])

    def _once(self, folder: Path, role: str, settings: Any) -> dict[str, Any]:
        """Run a role in a child process, once per distinct `settings`, and return its answer."""
        path = self.folder / f".{role}-{_digest(settings)}"
        with FileLock(f"{path}.lock"):
            if read_json(path).get("sweep") != self.token:
                (folder / ANSWER).unlink(missing_ok=True)
                self._child(folder, role)
                answer = read_json(folder / ANSWER)
                (folder / ANSWER).unlink(missing_ok=True)
                write_text(path, json.dumps({"sweep": self.token, "answer": answer}))
            return read_json(path)["answer"]

    def _place(self, job: dict[str, Any]) -> Path:
        """Return the folder that a job ran in before, under any number, or else a free folder."""
        with FileLock(self.folder / ".jobs.lock"):
            earlier = (
                folder
                for folder, other in self._all().items()
                if job["key"] in _keys_of(other) and other["sweep"] != self.token
                if has_same_start(folder, other, job)
            )
            numbered = (self.folder / str(number) for number in count(job["number"]))
            free = (path for path in numbered if not path.is_file() and not any(path.glob("*")))
            folder = next(earlier, None) or next(free)
            folder.mkdir(exist_ok=True)
            # From now on, only this command's jobs count as the sweep's jobs.
            write_text(self.folder / ".sweep", self.token)
            self._configs[folder] = job["config"] | {"run_dir": str(folder)}
            _save(folder, job | {"config": self._configs[folder]})
        return folder

    def _all(self) -> dict[Path, dict[str, Any]]:
        jobs = {path.parent: read_json(path) for path in sorted(self.folder.glob("*/job.json"))}
        return {folder: job for folder, job in jobs.items() if "key" in job}


def _result(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    """Return a job's result, or a failure if it could not be checked against the current data."""
    if "error" in job:
        return {"status": "failed", "error": job["error"]}
    return read_result(folder) or _NOT_RUN


def _data_of(folder: Path) -> dict[str, Any]:
    """Return the `data` entry of a job's result, which says what its checkpoint was trained on."""
    result = read_result(folder) if last_checkpoint(folder).exists() else {}
    return {"data": result["data"]} if "data" in result else {}


def _save(folder: Path, job: dict[str, Any]) -> None:
    write_text(folder / "job.json", json.dumps(cleaned(job), indent=2))


def _key(config: dict[str, Any]) -> str:
    """Return a hash that identifies a job, whatever the form of its overrides and its folder."""
    config = cleaned(upgraded(config)) | {"overrides": None, "run_dir": None}
    settings = {".".join(map(str, k)): v for k, v in leaves(config).items() if is_set(k, v)}
    return _digest(settings)


def _keys_of(job: dict[str, Any]) -> set[str]:
    """Return every key that the command of a stored job could have in the current release."""
    if job["key"] == _OUTDATED:
        return set()
    return {*map(_key, configs_of_job(job))}


def _resolved(cfg: DictConfig) -> dict[str, Any]:
    try:
        return to_plain(cfg)
    except OmegaConfBaseException as error:
        return {"unresolved": f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}."}


def _is_choice(override: str) -> bool:
    return override.partition("=")[0] not in ("run_dir", "sweep")


def _digest(value: Any) -> str:
    return hash_of(json.dumps(value, sort_keys=True))[:16]


def _note_failure(folder: Path, status: str, message: str) -> None:
    with log_to_file(folder / "run.log"):
        log.error(message)
    save_result(folder, {"status": status, "error": message, **_data_of(folder)})
