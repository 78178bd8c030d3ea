"""Resume an earlier run: find its folder, merge its config, and check what has changed."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from omegaconf import DictConfig, OmegaConf, open_dict

from stoker.core.console import log, say
from stoker.core.errors import UserError, some_of
from stoker.core.paths import absolute, data_path
from stoker.core.secrets import MASK, cleaned
from stoker.runs.config.compose import (
    USUAL,
    compose,
    rate_for,
    refuse_secrets,
    without_default_augment,
)
from stoker.runs.config.overrides import (
    escaped,
    from_plain,
    hidden_keys,
    key_of,
    leaves,
    on_top_of,
    text_of,
    to_plain,
    with_changes,
)
from stoker.runs.folder import ABSOLUTE_KEYS, last_checkpoint, read_result, save_result
from stoker.samples.hold_out import SplitHistory, is_among
from stoker.upgrade import upgraded

# This module imports torch, which `--help` must not load.
if TYPE_CHECKING:
    from stoker.readers.splits import Splits

# These keys apply to one command only, and are not stored for a resume.
_ONE_COMMAND = ("resume", "run_dir", "sweep")
_FIXED = ("seed", "model", "optim", "monitor", "finetune")
_NEW_RUN = "To start a new run from its weights instead, pass checkpoint={folder}."


def with_saved_overrides(overrides: list[str]) -> list[str]:
    """Prepend the overrides that the resumed run or the named checkpoint requires."""
    typed = {key_of(override): text_of(override) for override in overrides}
    checkpoint = typed.get("checkpoint")
    if checkpoint and typed.get("task") in ("eval", "predict", "export") and "data" not in typed:
        # This module imports torch, which `--help` must not load.
        from stoker.runs.scoring_data import overrides_for_checkpoint

        return overrides_for_checkpoint(overrides, typed)
    named = typed.get("run_dir" if typed.get("resume") == "auto" else "resume")
    if named and last_checkpoint(_folder_of(absolute(named))).exists():
        return on_top_of(
            _stored_config(_folder_of(absolute(named))).get("overrides", []), overrides
        )
    return overrides


def with_overrides_noted(cfg: DictConfig, overrides: list[str]) -> DictConfig:
    """Store the overrides in `cfg.overrides`, where tasks and a later resume can read them."""
    refuse_secrets(cfg)
    cfg = without_default_augment(cfg, overrides)
    remembered = [item for item in overrides if key_of(item) not in _ONE_COMMAND]
    cfg.overrides = escaped([item for item in remembered if not key_of(item).startswith("hydra")])
    return cfg


def folder_to_continue(cfg: DictConfig, job_folder: Path | None) -> Path | None:
    """Return the folder of the run that this command resumes, or None for a new run."""
    if job_folder or cfg.resume == "auto":
        if not (job_folder or cfg.run_dir):
            raise UserError("resume=auto continues the run in run_dir. Set run_dir=PATH as well.")
        folder = job_folder or absolute(cfg.run_dir)
        return folder if last_checkpoint(folder).exists() else None
    if cfg.resume is None:
        return None
    folder = _folder_of(data_path("resume", str(cfg.resume)))
    if not last_checkpoint(folder).exists():
        raise UserError(
            f"resume={cfg.resume} cannot go on: there is no {last_checkpoint(folder)}. Name a run "
            "folder that has one. To start if there is none, pass resume=auto with run_dir."
        )
    if cfg.run_dir and absolute(cfg.run_dir) != folder:
        raise UserError(
            f"A resumed run stays in {folder}. Leave out run_dir. {_NEW_RUN.format(folder=folder)}"
        )
    return folder


def started(cfg: DictConfig) -> DictConfig:
    """Return the config for a new run.

    A run that starts from a checkpoint uses the checkpoint's model settings, unless the command
    chooses a `model`. A checkpoint of another task provides only the name of its timm backbone.
    """
    if not cfg.checkpoint or not (cfg.task.get("trains") or cfg.task.get("takes_network")):
        return cfg
    from stoker.runs.starting import is_other_task
    from stoker.runs.stored import StoredRun

    stored, typed = StoredRun(cfg.checkpoint, cfg.allow_targets), [*map(key_of, cfg.overrides)]
    if is_other_task(stored, cfg):
        inputs = stored.run["config"].get("inputs", {}), cfg.get("inputs", {})
        are_timm = all(each.get("_target_", "").endswith(".timm_inputs") for each in inputs)
        if are_timm and "model.name" not in typed:
            cfg.model.name = escaped(stored.run["config"]["model"]["name"])
    elif "model" not in typed and stored.network_path is not None:
        typed_settings = {key: value for key, value in cfg.model.items() if f"model.{key}" in typed}
        sizes = {}
        if "image_size" in stored.node("model"):
            sizes["image_size"] = cfg.data.get("image_size")
        defaults = {rate_for(kind, cfg): kind for kind in USUAL}
        with open_dict(cfg):
            cfg.model = escaped(stored.node("model") | sizes | typed_settings)
            cfg.inputs = escaped(stored.node("inputs"))
        # A sweep has already resolved the default learning rate, but for the model that the
        # checkpoint's model replaces.
        has_default = cfg.optim.get("_target_", "").endswith(".adamw") and "optim.lr" not in typed
        if (
            has_default
            and not OmegaConf.is_interpolation(cfg.optim, "lr")
            and cfg.optim.lr in defaults
        ):
            cfg.optim.lr = rate_for(defaults[cfg.optim.lr], cfg)
    return cfg


def continued(cfg: DictConfig, folder: Path) -> DictConfig:
    """Return the config for a resumed run.

    This is the stored config, with the changes between the run's previous command and this command.
    """
    if not cfg.task.get("trains"):
        raise UserError(f"Only training can be resumed. For this task, pass checkpoint={folder}.")
    stored, now = _stored_config(folder), upgraded(to_plain(cfg))
    earlier = stored.get("overrides", [])
    try:
        composed = upgraded(to_plain(compose(earlier)))
    except UserError:
        # The previous command names an option that no longer exists, and this command replaces it.
        composed = stored
    config = now | with_changes(stored, _with_moved_paths(composed, stored), now)
    config = _with_secrets(config, now) | {"task": now["task"], "run_id": stored.get("run_id")}
    if keys := hidden_keys(config):
        raise UserError(f"A run folder keeps no secret. To go on, pass {some_of(keys)} again.")
    config["overrides"] = on_top_of(earlier, now["overrides"])
    before, after = leaves(cleaned(stored)), leaves(cleaned(config))
    changed = [key for key in before if key in after and before[key] != after[key]]
    changed = [key for key in changed if key[0] not in (*_ONE_COMMAND, "overrides", "task")]
    listed = ", ".join(f"{'.'.join(key)} from {before[key]} to {after[key]}" for key in changed)
    if any(key[0] in _FIXED for key in changed):
        raise UserError(
            f"A resumed run keeps its {', '.join(_FIXED)}, and this changes {listed}. "
            + _NEW_RUN.format(folder=folder)
        )
    if changed:
        say("changed", listed)
    if any(key[0] == "trainer" and key[1] in ("max_epochs", "max_steps") for key in changed):
        log.warning("The learning rate will jump, as its schedule now spans the run's new length.")
    return from_plain(config)


def check_resume_requirements(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    """Raise a `UserError` if a setting that determines the batches differs from the checkpoint's.

    A change in the contents of the training data causes only a warning.
    """
    for name, value in now.items():
        is_unknown = name == "hold-out" and not before.get(name)
        if name != "data" and not is_unknown and before.get(name, value) != value:
            raise UserError(
                f"The run cannot go on: its {name} changed from {str(before[name])[:200]} to "
                f"{str(value)[:200]}, so its steps and its schedule would no longer line up. "
                + _NEW_RUN.format(folder=folder)
            )
    if has_changed(before.get("data"), now["data"]):
        log.warning("The training data has changed since the checkpoint. The run goes on with it.")


def has_changed(before: object, now: object) -> bool:
    """Return True if two fingerprints of the data are known to differ."""
    return before is not None and before != now


def refuse_training_on_held_out(
    before: SplitHistory, splits: "Splits", is_changed: bool, folder: Path
) -> None:
    """Raise a `UserError` if the resumed run would train on its validation or test samples."""
    keys, cause = splits.ids("train"), None
    if keys is None or before.trained is None:
        if is_changed and before.held_by and splits.hold_out and splits.hold_out.splitter.share():
            cause = "its data has changed, and it keeps no list of the samples that it held out"
    elif scored := [ids for ids in (before.held, before.reserved) if ids is not None]:
        has_moved = is_among(keys, np.concatenate(scored)) & ~is_among(keys, before.trained)
        if has_moved.any():
            example = splits["train"].name(int(has_moved.argmax()))[-100:]
            cause = (
                f"{has_moved.sum():,} samples that it held out would now train, such as {example!r}"
            )
    if cause:
        raise UserError(
            f"The run cannot go on: {cause}. Restore the data. {_NEW_RUN.format(folder=folder)}"
        )


@contextmanager
def result_kept_if_refused(folder: Path) -> Iterator[None]:
    """Restore a finished run's `result.json` if a resume fails before it saves a checkpoint."""

    def stamps() -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in folder.glob("checkpoints/*.ckpt")}

    result, before = read_result(folder), stamps()
    try:
        yield
    except BaseException:
        if result.get("status") == "finished" and before and stamps() == before:
            save_result(folder, result)
        raise


def _with_secrets(stored: Any, now: Any) -> Any:
    """Replace masked secrets with their values in the current config.

    The current config has them from a file or from the environment.
    """
    if isinstance(stored, dict) and isinstance(now, dict):
        return {key: _with_secrets(value, now.get(key, value)) for key, value in stored.items()}
    return now if MASK in str(stored) else stored


def _with_moved_paths(composed: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Clear the relative data paths in `composed` that have moved with the current folder.

    Those paths then count as changed, so that they replace the stored absolute paths.
    """

    def has_moved(old: object, new: str) -> bool:
        paths = (str(absolute(str(text))) for text in (old, new))
        return [os.path.exists(path) or bool(glob.glob(path)) for path in paths] == [False, True]

    def forgotten(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: forgotten(value) for key, value in node.items()}
        # Other settings may be derived from a moved path, as in `${data.root}/images`.
        return None if isinstance(node, str) and node.startswith(moved) else node

    paths = ((composed["data"].get(key), stored["data"].get(key)) for key in ABSOLUTE_KEYS)
    moved = tuple(new for new, old in paths if isinstance(new, str) and has_moved(old, new))
    return composed | {"data": forgotten(composed["data"])}


def _folder_of(path: Path) -> Path:
    return path.parent.parent if path.name == "last.ckpt" else path


def _stored_config(folder: Path) -> dict[str, Any]:
    try:
        return upgraded(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise UserError(
            f"{folder / 'config.yaml'} cannot be read, so the run cannot be resumed. "
            + _NEW_RUN.format(folder=folder)
        ) from error
