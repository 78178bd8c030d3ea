"""Write a checkpoint whole or not at all, with what it needs to stand alone."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from stoker.errors import UserError
from stoker.paths import write_whole

FORMAT_VERSION = 1


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through the temp folder, so it is not atomic across disks."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        path = Path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for draft in path.parent.glob(".*.draft"):  # Left by a kill.
                draft.unlink()
            with write_whole(path) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise UserError(
                f"{path} cannot be saved: {cause.strerror}. Any earlier checkpoint is whole. "
                f"Make room, and then go on with resume={path.parent.parent}"
            ) from error


class Provenance(Callback):
    """Adds plain values to every checkpoint, so that it can be used without its run folder."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["run"] = {"format_version": FORMAT_VERSION, **self.facts}
