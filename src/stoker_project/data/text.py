"""Texts: in tables that are tokenised once, or streamed from files that are too large for that."""

from typing import Any

import torch

from stoker import DataModule, TextData, TextStreamData


class TextDataModule(TextData, DataModule):
    """`data=text`. Its arguments are the keys in `conf/data/_text.yaml`.

    `TextData` is what `stoker.text_loader` is made of. Its `setup` reads the tables, tokenises
    them once into the cache, and holds out a validation split if there is none. A batch is a dict
    of `input_ids`, `attention_mask`, `label` and `index`.
    """

    def train_dataloader(self) -> Any:
        return self.dataloader("train")

    def val_dataloader(self) -> Any:
        return self.dataloader("val")

    def test_dataloader(self) -> Any:
        return self.dataloader("test")

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if self.trainer and self.trainer.training:
            self.count_tokens(batch)  # For the run's last lines. On a GPU it would cost a wait.
        return super().transfer_batch_to_device(batch, device, dataloader_idx)


class TextStreamDataModule(TextStreamData, TextDataModule):
    """`data=text_stream`: the same batches, in flat memory and with no index of rows."""
