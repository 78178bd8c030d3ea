"""An extension of mkdocstrings that shows the `Example:` section of a docstring as code."""

import re
from typing import Any

import griffe


class DoctestExamples(griffe.Extension):
    """Rename the section to `Examples:`, the only title under which griffe recognises `>>>`."""

    def on_instance(self, *, obj: griffe.Object, **others: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
