"""Load a saved model and evaluate it, without a training backend. The names in __init__.pyi are public."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
