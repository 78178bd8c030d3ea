"""Tell classes from tags and values, and number the classes."""

import numpy as np

from stoker.arrays.files import StoredArray
from stoker.console import say
from stoker.errors import UserError
from stoker.samples.labels import label_numbers, label_of_value, order_classes


def read_targets(
    stored: dict[str, StoredArray], kind: str, classes: list[str] | None = None
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class names, which are none for values, and each split's targets."""
    targets = {split: _plain(array) for split, array in stored.items()}
    first, train = next(iter(targets.items()))
    if kind == "auto":
        kind = "classes" if _is_one_hot(train) or _looks_like_classes(train) else "values"
        if train.dtype.kind == "f" or kind == "values":
            say("targets", f"taken as {kind}; data.targets changes that")
    if kind == "values":
        if train.dtype.kind not in "biuf":
            raise UserError(f"{stored[first]} holds text, not values. Pass data.targets=classes.")
        return [], {split: values.astype(np.float32) for split, values in targets.items()}

    if kind == "tags":
        for split, values in targets.items():
            is_table = values.ndim == 2 and values.shape[1] == train.shape[-1]
            if not is_table or not np.isin(values, (0, 1)).all():
                raise UserError(
                    f"For data.targets=tags, {stored[split]} needs a column of 0 and 1 for each "
                    f"tag, and is {values.dtype} {values.shape}. Check data.targets_key."
                )
        names = [str(number) for number in range(train.shape[1])]
        return names, {split: values.astype(np.uint8) for split, values in targets.items()}

    classes, labels = classes or [], {}
    for split, values in targets.items():
        values = values.argmax(axis=1) if _is_one_hot(values) else values
        if values.ndim != 1:
            raise UserError(
                f"{stored[split]} has the shape {values.shape}, so it is not one class a sample. "
                "For several a sample, pass data.targets=tags or data.targets=values."
            )
        unique, places = np.unique(values, return_inverse=True)
        names = [label_of_value(value) for value in unique.tolist()]
        classes = classes or order_classes(names, str(stored[split]), "Check data.targets_key.")
        numbers = label_numbers(names, classes, split, str(stored[split]))
        labels[split] = np.array([numbers[name] for name in names], np.int64)[places]
    return classes, labels


def _plain(array: StoredArray) -> np.ndarray:
    values = array.values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0, 0]
        raise UserError(f"{array} has NaN or infinity in row {row}. Remove or fill such rows.")
    return values[:, 0] if values.shape[1:] == (1,) else values


def _is_one_hot(values: np.ndarray) -> bool:
    return values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()  # type: ignore[return-value]


def _looks_like_classes(values: np.ndarray) -> bool:
    if values.ndim != 1 or values.dtype.kind != "f":
        return values.ndim == 1
    return bool((values % 1 == 0).all()) and len(np.unique(values)) <= min(100, len(values) / 2)
