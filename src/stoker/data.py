"""What a data module needs: its `Context`, its `Splits` and the hold-out for validation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("stoker", __file__)
