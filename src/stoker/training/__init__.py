"""The Trainer, its callbacks, the scores, fine-tuning, and the bridge from data to Lightning."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
