"""Load pretrained models, and find the tokenizer or the image preprocessing that they expect."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("stoker", __file__)
