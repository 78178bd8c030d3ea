"""The engine. Its public names are listed in the `__init__.pyi` of this package and of those in it.

Worker processes import this file, so every name is imported only when it is first used.
"""

import os

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Without this, albumentations calls the network whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
# The loader's workers are the parallelism, and the tokenizers' own pool does not survive a fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
