"""Read a user's folders, tables, stores and URLs into the `Samples` of each split."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
