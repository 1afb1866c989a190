"""Exact, fast interventions on language models, in JAX.

The public interface is what `__init__.pyi` imports, with the `__all__` of each module there. Each
name is imported on first use, so that the command line starts without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
