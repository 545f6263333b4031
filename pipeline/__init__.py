"""lumipick from Python: `Gallery`, `evaluate`, and their stages, with one sample a row.

__init__.pyi lists the exports. Each is imported on first use, so that the command line starts
without scikit-learn or Numba.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
