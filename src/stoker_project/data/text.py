"""The data modules for text: tables that are tokenised once, and streams of larger files."""

from typing import Annotated, Any

from stoker import DataModule
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.loading import Positive, Sampler
from stoker.readers import TextOptions, choose_tokenizer, read_texts, stream_texts, tokenise
from stoker.text import MaxLength, PadCollate, Padding, TextInputs
from stoker.training import SplitLoader


class TextDataModule(DataModule):
    """The data module for texts in tables (`data=text`).

    A batch is a dict of `input_ids`, `attention_mask`, `label` and `index`.

    The run supplies `context`. The other arguments are the keys in `conf/data/_text.yaml`.
    `options` collects the keys that say where the tables are and how they are read.
    """

    # The `data=` option that reads new input for a model that was trained on this data.
    data_option = "text"

    def __init__(
        self,
        context: Context,
        inputs: TextInputs,
        sampler: Sampler,
        val_share: Share = 0.1,
        folds: Folds = None,
        fold: Fold = 0,
        max_length: MaxLength = None,
        padding: Padding = "longest",
        pad_multiple: Positive = 1,
        bucket: bool = True,
        **options: Annotated[Any, TextOptions],
    ) -> None:
        super().__init__(context)
        self.options, self.inputs, self.max_length = TextOptions(**options), inputs, max_length
        self.val_share, self.folds, self.fold = val_share, folds, fold
        self.padding, self.pad_multiple = padding, pad_multiple
        self.sampler, self.bucket = sampler, bucket

    def setup(self, stage: str | None = None) -> None:
        if self.is_set_up:
            return
        splits = self.read()
        self.split(splits)

        # Split first, so that a tokenizer that is trained on this data never sees held-out text.
        self.tokenizer = choose_tokenizer(splits, self.inputs, self.max_length)
        # `PadCollate` pads each batch to its longest text, unless `padding` is `max_length`. To pad
        # in another way, subclass `PadCollate` and override `gather`.
        collate = PadCollate.for_tokenizer(self.tokenizer, self.padding, self.pad_multiple)
        tokenise(splits, self.tokenizer, collate)

        # The sampler orders the training samples. `sampler=weighted` favours the rare classes.
        # With `bucket`, texts of similar lengths share a batch, which reduces padding.
        self.serve(splits, self.sampler, bucket=self.bucket)

    def read(self) -> Splits:
        """Read each split's texts and labels. The input of `task=predict` is the split `test`."""
        return read_texts(self.options, self.context)

    def split(self, splits: Splits) -> None:
        """Hold out part of each class for validation, if the data has no validation split."""
        hold_out(splits, self.val_share, self.folds, self.fold)

    # `loader=` sets the batch size and the workers. With several devices, each gets one shard.

    def train_dataloader(self) -> SplitLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> SplitLoader:
        return self.dataloader("val")

    def test_dataloader(self) -> SplitLoader:
        return self.dataloader("test")


class TextStreamDataModule(TextDataModule):
    """The data module that streams texts from files (`data=text_stream`).

    Its batches have the same format as for `data=text`. It keeps no index of the rows, so memory
    use does not grow with the size of the files.
    """

    def __init__(
        self,
        shuffle_buffer: Positive = 20_000,
        steps_per_epoch: Positive | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.shuffle_buffer, self.steps_per_epoch = shuffle_buffer, steps_per_epoch

    def read(self) -> Splits:
        return stream_texts(self.options, self.context, self.shuffle_buffer, self.steps_per_epoch)

    @property
    def streams(self) -> dict[str, Any]:
        """The splits by name, each as an `IterableDataset` of batches for a plain `DataLoader`."""
        return {split: self.loaders_of(split)[0].plan for split in self.splits}
