"""Texts: in tables that are tokenised once, or streamed from files that are too large for that."""

from typing import Annotated, Any

from stoker import DataModule
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.loading import Positive, Sampler
from stoker.readers import TextOptions, choose_tokenizer, read_texts, stream_texts, tokenise
from stoker.text import MaxLength, PadCollate, Padding, TextInputs
from stoker.training import SplitLoader


class TextDataModule(DataModule):
    """`data=text`. A batch is a dict of `input_ids`, `attention_mask`, `label` and `index`.

    The run gives the `context`. The other arguments are the keys in `conf/data/_text.yaml`, of
    which the `options` say where the tables are and how they are read.
    """

    data_option = "text"  # The `data=` that reads new input for a model of this data.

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

        # The split comes first, so that a tokenizer that is learnt sees no held-out text.
        self.tokenizer = choose_tokenizer(splits, self.inputs, self.max_length)
        # The collate pads each batch to its own longest text, unless `padding` is `max_length`.
        # To pad in another way, give a subclass of it your own `gather`.
        collate = PadCollate.for_tokenizer(self.tokenizer, self.padding, self.pad_multiple)
        tokenise(splits, self.tokenizer, collate)

        # The sampler orders the training samples. `sampler=weighted` favours the rare classes.
        # With `bucket`, texts of similar lengths then share a batch, so that little is padding.
        self.serve(splits, self.sampler, bucket=self.bucket)

    def read(self) -> Splits:
        """Each split's texts and labels. The input of `task=predict` is the split `test`."""
        return read_texts(self.options, self.context)

    def split(self, splits: Splits) -> None:
        """Hold out a share of each class for validation, if the data has no split for that."""
        hold_out(splits, self.val_share, self.folds, self.fold)

    # `loader=` sets the batch size and the workers. On several devices, each gets its share.

    def train_dataloader(self) -> SplitLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> SplitLoader:
        return self.dataloader("val")

    def test_dataloader(self) -> SplitLoader:
        return self.dataloader("test")


class TextStreamDataModule(TextDataModule):
    """`data=text_stream`: the same batches, in flat memory and with no index of rows."""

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
        """Each split as an `IterableDataset` of batches, for a plain `DataLoader`."""
        return {split: self.loaders_of(split)[0].plan for split in self.splits}
