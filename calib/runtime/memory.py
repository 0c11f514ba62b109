"""Keeping one step's models from adding to the next step's peak."""

import ctypes
import gc
import sys

# For a smaller model, saving memory costs more time than it is worth.
LARGE_BYTES = 2**25


def release_memory(model_bytes: int = LARGE_BYTES) -> None:
    """Graphs are full of cycles, and glibc keeps what a closed session freed."""
    if model_bytes < LARGE_BYTES:
        return
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
