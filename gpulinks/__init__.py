"""For every image of a web page, the paragraph it belongs with and a ranked list of terms.

The public names are declared in `__init__.pyi` and imported on first access, so `import gpulinks` does not load torch.
"""

import logging

import lazy_loader

__version__ = "0.1.0"

__getattr__, _, _lazy_names = lazy_loader.attach_stub(__name__, __file__)

# The estimators are excluded so that `import *` and `help` work without scikit-learn.
__all__ = [name for name in _lazy_names if name not in ("AffinityPropagation", "KMeans")]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
