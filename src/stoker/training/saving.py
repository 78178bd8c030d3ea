"""Write a checkpoint whole or not at all, with what it needs to stand alone."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from stoker.console import as_command
from stoker.errors import UserError, some_of
from stoker.paths import reason, write_whole
from stoker.secrets import cleaned

FORMAT_VERSION = 4
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through the temp folder, so it is not atomic across disks."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        # `save_hyperparameters` also keeps networks and partials, which the config can make again.
        for key in checkpoint.keys() & _HYPERPARAMETERS:
            plain = {k: v for k, v in dict(checkpoint[key]).items() if _is_plain(v)}
            checkpoint[key] = cleaned(plain)
        save_checkpoint(checkpoint, Path(path))
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise UserError(
                f"{path} holds {some_of(sorted(unsafe), 5)}, and so cannot be opened safely. Let "
                "`state_dict` and `on_save_checkpoint` store only tensors and plain Python values."
            )


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write it whole or not at all, and if not, say how the run can go on."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for draft in path.parent.glob(".*.draft"):  # Left by a kill.
            with suppress(OSError):
                draft.unlink()
        with write_whole(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps it.
        if not isinstance(cause, OSError):
            raise
        folder = path.parent.parent
        if path.with_name("last.ckpt").exists():
            way_on = f"go on with {as_command([f'resume={folder}'])}"
        else:
            added = as_command([f"run_dir={folder}", "resume=auto"])
            way_on = f"give the same command again, with {added}"
        raise UserError(
            f"{path} cannot be saved: {reason(cause)}. Any earlier checkpoint is whole. Make "
            f"room, or close any program that has the file open. Then {way_on}"
        ) from error


class Provenance(Callback):
    """Adds plain values to every checkpoint, so that it can be used without its run folder."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.samples: dict[str, Any] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["run"] = {"format_version": FORMAT_VERSION, **self.facts}
        checkpoint["samples"] = self.samples
