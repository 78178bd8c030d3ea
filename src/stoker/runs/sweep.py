"""A sweep: one folder and one process a job, and at the end one table."""

import hashlib
import json
import math
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from stoker.config.overrides import key_of, on_top_of
from stoker.config.plain import leaves, to_plain
from stoker.config.upgrade import upgraded, with_model_crops
from stoker.console import log, log_to_console, log_to_file
from stoker.paths import write_text
from stoker.reports.ranking import Job, is_loader_key
from stoker.runs.children import run_children
from stoker.runs.folder import read_json, read_result, save_result
from stoker.runs.job_processes import JobProcesses

FORMAT_VERSION = 2
WARM_UP_SECONDS = 60
_ANSWER = ".answer.json"
_OUTDATED = "outdated"
# Keys that the first release lacked, and the value at which each changes nothing.
_ADDED: dict[str, Any] = dict.fromkeys(("tta", "loss", "like")) | {"metrics": {}, "scores": "best"}
_ADDED |= {"mixup": 0, "cutmix": 0, "erase": 0, "_target_": "stoker.training.finetune.Full"}
_NOT_RUN = {"status": "not run"}


@dataclass
class Sweep:
    """Hydra's launchers may send this to other processes, which then share only its folder."""

    folder: Path
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # Tells this command's jobs.
    waiting: list[Path] = field(default_factory=list)
    _processes: JobProcesses | None = None  # For the jobs that no launcher has taken.

    def add(
        self, cfg: DictConfig, number: int, overrides: list[str], run_now: bool
    ) -> float | None:
        """With `run_now`, this returns the job's monitored metric, which is NaN if it failed."""
        log_to_console()
        cfg.run_dir = None
        config = _resolved(cfg)
        job = {"format_version": FORMAT_VERSION, "key": _key(config), "sweep": self.token}
        folder = self._place(job | {"number": number, "overrides": overrides, "config": config})
        if not run_now:
            self.waiting.append(folder)
            return None
        folder = self._run(folder)
        result = read_result(folder)
        value = result["monitor"]["value"] if "monitor" in result else None
        value = (
            result.get("speed", {}).get("samples_per_s")
            if "seconds" in config.get("task", {})
            else value
        )
        return math.nan if value is None else value

    def begin(self) -> None:
        """Mark the folder as a sweep's, even if no job gets to start."""
        if not (self.folder / ".sweep").exists():
            write_text(self.folder / ".sweep", "")

    @contextmanager
    def in_this_process(self) -> Iterator[None]:
        """Jobs that no launcher takes are started from here, and share its imports."""
        with closing(JobProcesses()) as self._processes:
            yield

    def run_again(self, job: Job, change: str, value: Any) -> None:
        """Resume a finished job, with one `trainer` key changed."""
        folder = self.folder / job.name
        config = read_json(folder / "job.json")["config"]
        config["trainer"][change] = value
        config["overrides"] = on_top_of(
            config["overrides"], [f"trainer.{change}={json.dumps(value)}"]
        )
        write_text(path := folder / ".again.json", json.dumps({"config": config}))
        self._child(folder, "job", path.name)
        path.unlink()

    def run_waiting(self) -> None:
        # In a mixed order, a host that warms up or slows down favours no swept value.
        random.Random(0).shuffle(self.waiting)
        while self.waiting:
            self._run(self.waiting[0])
            del self.waiting[0]

    def jobs(self) -> list[Job]:
        found = [(job, path) for path, job in self._all().items() if job["sweep"] == self.token]
        return [
            Job(path.name, job["overrides"], read_result(path) or _NOT_RUN, job.get("note"))
            for job, path in sorted(found, key=lambda item: item[0]["number"])
        ]

    def _run(self, folder: Path) -> Path:
        """This returns where the job's result is, which is elsewhere if it had to run anew."""
        job, result = read_json(folder / "job.json"), read_result(folder)
        shown = " ".join(item for item in job["overrides"] if _is_choice(item))
        if result.get("status") == "finished":
            before, now = result.get("data", {}), self._data_now(folder, job["config"])
            if not now or _holds_the_same(before, now):
                log.info(f"\njob {folder.name}: {shown} (finished earlier)")
                _note_any_doubt(folder, job, before, now)
                return folder
            log.warning(f"Job {folder.name} ran on other classes or counts, so it is run anew.")
            _save(folder, job | {"key": _OUTDATED, "sweep": None})
            folder = self._place(job)
        log.info(f"\njob {folder.name}: {shown}")
        config = job["config"]
        if "unresolved" in config:
            _note_failure(folder, "failed", config["unresolved"])
            return folder
        (folder / "result.json").unlink(missing_ok=True)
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

    def _child(self, folder: Path, role: str, file: str = "job.json") -> int:
        if self._processes is None:
            return run_children([folder / file, role], [{}])
        return self._processes.run([folder / file, role], len(self.waiting) + (role != "job"))

    def _warm_up(self, folder: Path, config: dict[str, Any]) -> None:
        """Or the first job would read its files from the disk, and the later ones from RAM."""
        self._once(folder, "warm", config["data"])

    def _data_now(self, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
        """The `data` part of the result that this job would give today. Empty if unknown."""
        if config["checkpoint"] and not config["task"].get("trains"):  # Its data is not `data`.
            return {}
        return self._once(folder, "describe", [config["data"], config["seed"]])

    def _once(self, folder: Path, role: str, settings: Any) -> dict[str, Any]:
        """What a child of this role answers. Jobs that have the same `settings` share one child."""
        path = self.folder / f".{role}-{_digest(settings)}"
        with FileLock(f"{path}.lock"):
            if read_json(path).get("sweep") != self.token:
                (folder / _ANSWER).unlink(missing_ok=True)
                self._child(folder, role)
                answer = read_json(folder / _ANSWER)
                (folder / _ANSWER).unlink(missing_ok=True)
                write_text(path, json.dumps({"sweep": self.token, "answer": answer}))
            return read_json(path)["answer"]

    def _place(self, job: dict[str, Any]) -> Path:
        """Put a job where it ran before, whatever its number was then, or else in a free folder."""
        with FileLock(self.folder / ".jobs.lock"):
            earlier = (
                folder
                for folder, other in self._all().items()
                if job["key"] in _keys_of(other) and other["sweep"] != self.token
            )
            numbered = (self.folder / str(number) for number in count(job["number"]))
            free = (path for path in numbered if not path.is_file() and not any(path.glob("*")))
            folder = next(earlier, None) or next(free)
            folder.mkdir(exist_ok=True)
            write_text(
                self.folder / ".sweep", self.token
            )  # The jobs that count are this command's.
            _save(folder, job | {"config": job["config"] | {"run_dir": str(folder)}})
        return folder

    def _all(self) -> dict[Path, dict[str, Any]]:
        jobs = {path.parent: read_json(path) for path in sorted(self.folder.glob("*/job.json"))}
        return {folder: job for folder, job in jobs.items() if "key" in job}


def warm_up(cfg: DictConfig) -> None:
    """Read a first epoch's data, so that the OS holds it. The job itself reports any mistake."""
    from stoker.runs.parts import make_datamodule

    log.disabled = True
    with suppress(Exception), closing(make_datamodule(cfg)) as data:
        limit, deadline = cfg.trainer.limit_train_batches, time.monotonic() + WARM_UP_SECONDS
        for done, _ in enumerate(data.training_batches(0), 1):
            if (isinstance(limit, int) and done >= limit) or time.monotonic() > deadline:
                break


def describe_data(cfg: DictConfig) -> None:
    """Say what the data holds today. The sweep warns if there is no answer."""
    from stoker.runs.parts import describe, make_datamodule

    log.disabled, folder = True, Path(cfg.run_dir)
    with suppress(Exception), closing(make_datamodule(cfg)) as data:
        write_text(folder / _ANSWER, json.dumps(describe(data, folder)["data"]))


def _holds_the_same(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """A count is None if it is not known before the split is used."""
    counts = before.get("counts", {})
    return all(before.get(name) == now[name] for name in ("classes", "class_counts")) and all(
        count in (None, counts.get(split)) for split, count in now["counts"].items()
    )


def _note_any_doubt(
    folder: Path, job: dict[str, Any], before: dict[str, Any], now: dict[str, Any]
) -> None:
    """A copy of the data looks changed too, so this alone throws no finished job away."""
    if not now or "version" not in before:
        doubt = "its data cannot be compared with today's"
    elif before["version"] != now["version"]:
        doubt = "its data's files have been copied or changed since"
    else:
        return
    log.warning(f"Job {folder.name} may be out of date: {doubt}. Delete {folder} to run it anew.")
    _save(folder, job | {"note": f"{folder.name} may be out of date"})


def _save(folder: Path, job: dict[str, Any]) -> None:
    write_text(folder / "job.json", json.dumps(job, indent=2))


def _key(config: dict[str, Any]) -> str:
    """What a job is, however it was typed and wherever it runs."""
    config = upgraded(config) | {"overrides": None, "run_dir": None}
    # A key that a later release has added does not make another job, while it is not set.
    data = {k: v for k, v in config.get("data", {}).items() if v not in (None, "auto")}
    config |= {"data": {"fold": 0, "store_format": "raw"} | data}
    is_set = {key: own for key, own in leaves(config).items() if own != _ADDED.get(key[-1], ...)}
    return _digest({".".join(map(str, key)): own for key, own in is_set.items()})


def _keys_of(job: dict[str, Any]) -> set[str]:
    """A stored job's own key, and that of its config in today's terms."""
    if job["key"] == _OUTDATED:
        return set()
    config = upgraded(job["config"])
    return {_key(config), _key(with_model_crops(config) if job["format_version"] == 1 else config)}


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
