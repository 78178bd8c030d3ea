"""The built-in tasks that `task=` chooses from. Training is the project's own task."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("stoker", __file__)
