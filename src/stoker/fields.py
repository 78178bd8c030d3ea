"""The kinds of value that a sample may have. Subclass `Field` to add a kind."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("stoker", __file__)
