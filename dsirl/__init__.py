"""Planning and inverse reinforcement learning for people who are not perfectly rational."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported when first used, so `dsirl --help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
