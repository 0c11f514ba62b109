"""Keeping one step's models from adding to the next step's peak."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """Graphs are full of cycles, and glibc keeps what a closed session freed."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
