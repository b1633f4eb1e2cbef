"""Few-shot image recognition: one ViT, pluggable heads, a prototype index.

__init__.pyi lists the whole public API. Each name loads on first use, so that predicting from an
index never imports torch.
"""

import os

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# After a product, NumPy's idle threads spin for 2**28 cycles, on the cores that embed the next
# images. It reads this on import.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
