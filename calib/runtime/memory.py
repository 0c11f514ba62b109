"""Keeping one step's models from adding to the next step's peak.

Memory is given back at two moments: before a large model is loaded, and when a job on a large model takes a new step.
"""

import ctypes
import gc
import sys
from collections.abc import Callable

from calib.progress import Progress

# For a smaller model, saving memory costs more time than it is worth.
LARGE_BYTES = 2**25


def release_memory(model_bytes: int) -> None:
    """Graphs are full of cycles, and glibc keeps what a closed session freed."""
    if model_bytes < LARGE_BYTES:
        return
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def releasing(progress: Progress, model_bytes: Callable[[], int]) -> Progress:
    """A step is a new stage, or a round of one whose end is not known, such as a candidate of the search."""
    latest = None

    def told(stage: str, done: int, total: int | None) -> None:
        nonlocal latest
        if stage != latest or total is None:
            release_memory(model_bytes())
        latest = stage
        progress(stage, done, total)

    return told
