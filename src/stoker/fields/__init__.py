"""The kinds of value that a sample may have. Subclass `Field` for one of your own."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
