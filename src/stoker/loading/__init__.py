"""Plans, samplers, the cache and the engines. None of it knows what a sample holds."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
