"""`TrainingAlgo`, the algorithms built on it, and their settings.

`__init__.pyi` lists the names. Each loads on first use, so the settings import without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
