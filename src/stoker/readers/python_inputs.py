"""The splits of a data module whose model is called on inputs that are given in Python."""

from stoker.loading.context import Context
from stoker.readers.manifest import Manifest
from stoker.readers.options import TableOptions
from stoker.readers.splits import Splits
from stoker.samples.field import Field


def empty_splits(context: Context, **fields: Field) -> Splits:
    """Return an empty test split, whose field has the settings that a checkpoint recorded.

    `stoker.load` fills a copy of the field with the user's inputs, through `Field.from_inputs`.

    Args:
        context: The context of a trained model, which has `new_input`.
        **fields: One field with no values, under the name that the model's batches use.

    Example:
        >>> splits = empty_splits(context, image=fields.Image([], size=224))
    """
    manifest = Manifest(TableOptions(cache="none"), context)
    samples = {"test": manifest.split_samples(None, fields)}
    return manifest.splits(
        "inputs", samples, class_names=manifest.model.classes if manifest.model else []
    )
