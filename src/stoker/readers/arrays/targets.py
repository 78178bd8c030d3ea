"""Tell classes from tags and values, and read each from an array."""

import numpy as np

from stoker.console import say
from stoker.errors import UserError
from stoker.readers.arrays.files import StoredArray
from stoker.samples.labels import label_of_value


def kind_of(array: StoredArray, typed: str) -> str:
    """What `data.targets` comes to for these training targets."""
    if typed != "auto":
        return typed
    values = _plain(array)
    kind = "classes" if _is_one_hot(values) or _looks_like_classes(values) else "values"
    if values.dtype.kind == "f" or kind == "values":
        say("targets", f"taken as {kind}; data.targets changes that")
    return kind


def classes_in(array: StoredArray) -> tuple[np.ndarray, list[str]]:
    """Each sample's label, as a place in a list of the different ones, and that list."""
    values = _plain(array)
    values = values.argmax(axis=1) if _is_one_hot(values) else values
    if values.ndim != 1:
        raise UserError(
            f"{array} has the shape {values.shape}, so it is not one class a sample. "
            "For several a sample, pass data.targets=tags or data.targets=values."
        )
    unique, places = np.unique(values, return_inverse=True)
    return places, [label_of_value(value) for value in unique.tolist()]


def marks_in(array: StoredArray) -> np.ndarray:
    """Whether each sample has each tag. "No" is 0 throughout, or -1 throughout."""
    values = _plain(array)
    if values.ndim != 2 or not any(np.isin(values, (no, 1)).all() for no in (0, -1)):
        raise UserError(
            f"For data.targets=tags, {array} needs a column of 0 and 1 for each tag, and is "
            f"{values.dtype} {values.shape}. Check data.targets_key."
        )
    return values > 0


def values_in(array: StoredArray) -> np.ndarray:
    """Each sample's values, of which some may be NaN."""
    values = _plain(array)
    if values.dtype.kind not in "biuf":
        raise UserError(f"{array} holds text, not values. Pass data.targets=classes.")
    return values


def _plain(array: StoredArray) -> np.ndarray:
    values = array.values
    if values.dtype.kind == "f":
        rows = values.reshape(len(values), -1)
        if (is_bad := np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)).any():
            raise UserError(
                f"{array} has NaN or infinity in row {is_bad.argmax()}. Remove or fill such rows."
            )
    return values[:, 0] if values.shape[1:] == (1,) else values


def _is_one_hot(values: np.ndarray) -> bool:
    is_marks = values.ndim == 2 and np.isin(values, (0, 1)).all()
    return bool(is_marks and (values.sum(axis=1) == 1).all())


def _looks_like_classes(values: np.ndarray) -> bool:
    if values.ndim != 1 or values.dtype.kind != "f":
        return values.ndim == 1
    return bool((values % 1 == 0).all()) and len(np.unique(values)) <= min(100, len(values) / 2)
