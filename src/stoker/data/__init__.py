"""A dataset's splits as a run sees them: held out, checked, and served by loaders."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
