"""Read text files as people save them, in any encoding and with any line ends."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("stoker", __file__)
