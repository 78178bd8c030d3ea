"""Whether what a sweep's job did earlier still holds for today's data and starting checkpoint."""

import hashlib
import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from xxhash import xxh3_128

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.paths import absolute, write_text
from stoker.readers.tree import Tree
from stoker.runs.folder import checkpoint_in, last_checkpoint

ANSWER = ".answer.json"


def describe_data(cfg: DictConfig) -> None:
    """In a child: write down what the job's data holds today, or why that is not known."""
    from stoker.runs.build import describe, make_datamodule
    from stoker.runs.stored import StoredRun

    log.disabled, folder = True, Path(cfg.run_dir)
    inputs, known = None, dict[str, Any]()
    with suppress(UserError):  # The job reads its data as the release that it began with did.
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
    if before.get("version") and now["version"]:
        return before["version"] == now["version"]
    # Some data has no content hash. A count is None if it is unknown until the split is used.
    counts = before.get("counts", now["counts"])
    return (
        now["saved_at"] <= (folder / "provenance.json").stat().st_mtime
        and all(before.get(name, now[name]) == now[name] for name in ("classes", "class_counts"))
        and all(count in (None, counts.get(split)) for split, count in now["counts"].items())
    )


def start_of(config: dict[str, Any]) -> str | None:
    """The digest of the checkpoint that a job starts from. The job itself reports a missing one."""
    with suppress(UserError, OSError):
        if config.get("checkpoint"):
            with open(checkpoint_in(absolute(config["checkpoint"])), "rb") as file:
                return hashlib.file_digest(file, xxh3_128).hexdigest()
    return None


def has_same_start(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Compare two records of a job. Older ones have no digest, so the files' times decide."""
    if "start" in before or not now["start"]:
        return before.get("start") == now["start"]
    start, begun = checkpoint_in(absolute(now["config"]["checkpoint"])), folder / "provenance.json"
    return not begun.exists() or start.stat().st_mtime <= begun.stat().st_mtime


def _latest_change(places: list[Path]) -> float:
    under = (Tree().files_under(place) if place.is_dir() else [place] for place in places)
    files = [path for paths in under for path in map(Path, paths) if path.exists()]
    return max((path.stat().st_mtime for path in files), default=0)
