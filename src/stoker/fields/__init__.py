"""The kinds of value that a sample may have. Subclass `Field` for one of your own.

Worker processes import this file, so every name is imported only when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.fields.field import Field
    from stoker.fields.image import Image
    from stoker.fields.labels import Classes, Tags, Values
    from stoker.fields.text import Text

_HOMES = {
    "Classes": "labels",
    "Field": "field",
    "Image": "image",
    "Tags": "labels",
    "Text": "text",
    "Values": "labels",
}
__all__ = [
    "Classes",
    "Field",
    "Image",
    "Tags",
    "Text",
    "Values",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker.fields' has no attribute {name!r}")
    return getattr(import_module(f"stoker.fields.{_HOMES[name]}"), name)
