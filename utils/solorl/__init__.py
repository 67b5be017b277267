"""The code that all scripts share. The names in __init__.pyi are the stable public API; the modules are internal."""

import lazy_loader

# Each name is imported on first use, so that --help, evaluation and the tools load only what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
