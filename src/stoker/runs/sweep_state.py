"""Check whether an earlier job of a sweep still matches the data and the starting checkpoint."""

import hashlib
import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from xxhash import xxh3_128

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.hashing import DIGEST_PREFIX
from stoker.core.paths import absolute, write_text
from stoker.readers.tree import Tree
from stoker.runs.folder import checkpoint_in, last_checkpoint

ANSWER = ".answer.json"


def describe_data(cfg: DictConfig) -> None:
    """Write a summary of the job's current data, or the error from reading it, to `ANSWER`.

    This runs in a child process.
    """
    from stoker.runs.build import describe, make_datamodule
    from stoker.runs.stored import StoredRun

    log.disabled, folder = True, Path(cfg.run_dir)
    inputs, known = None, dict[str, Any]()
    # Use the checkpoint's settings, so that the data is read as by the release that started the
    # job.
    with suppress(UserError):
        stored = StoredRun(last_checkpoint(folder))
        inputs, known = stored.inputs(), {"seen": stored.seen("score")}
    try:
        with closing(make_datamodule(cfg, inputs, **known)) as data:
            saved_at = _latest_change(data.splits.places)
            answer = describe(data, folder)["data"] | {"saved_at": saved_at}
    except Exception as error:
        answer = {"error": str(UserError(error))}
    write_text(folder / ANSWER, json.dumps(answer))


def has_same_data(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Compare the `data` of a job's result with the answer of `describe_data`."""
    # The version in an older result was made in another way, and so says nothing.
    if (before.get("version") or "").startswith(DIGEST_PREFIX) and now["version"]:
        return before["version"] == now["version"]
    # Some data has no content hash. A count is None if it is unknown until the split is used.
    counts = before.get("counts", now["counts"])
    return (
        now["saved_at"] <= (folder / "provenance.json").stat().st_mtime
        and all(before.get(name, now[name]) == now[name] for name in ("classes", "class_counts"))
        and all(count in (None, counts.get(split)) for split, count in now["counts"].items())
    )


def start_of(config: dict[str, Any]) -> str | None:
    """Return the content hash of the checkpoint that a job starts from, or None.

    A missing checkpoint is not an error here, because the job itself reports it.
    """
    with suppress(UserError, OSError):
        if config.get("checkpoint"):
            with open(checkpoint_in(absolute(config["checkpoint"])), "rb") as file:
                return hashlib.file_digest(file, xxh3_128).hexdigest()
    return None


def has_same_start(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Return True if two records of a job have the same starting checkpoint.

    Older records have no content hash, so modification times are compared instead.
    """
    if "start" in before or not now["start"]:
        return before.get("start") == now["start"]
    start, begun = checkpoint_in(absolute(now["config"]["checkpoint"])), folder / "provenance.json"
    return not begun.exists() or start.stat().st_mtime <= begun.stat().st_mtime


def _latest_change(places: list[Path]) -> float:
    under = (Tree().files_under(place) if place.is_dir() else [place] for place in places)
    files = [path for paths in under for path in map(Path, paths) if path.exists()]
    return max((path.stat().st_mtime for path in files), default=0)
