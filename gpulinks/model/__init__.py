"""The fitted model. `Model` needs torch and is imported lazily, because workers import this package for `batches`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
