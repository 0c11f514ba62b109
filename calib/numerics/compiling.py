"""Compiling a loop with Numba, wherever calib is installed."""

import logging
from collections.abc import Callable
from typing import Any

import numba

_log = logging.getLogger(__name__)


def compiled(*signatures: Any, **options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile to release the GIL, at once if signatures are given, and keep the result on disk if there is room."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        try:
            return numba.njit(list(signatures) or None, cache=True, nogil=True, **options)(function)
        except (RuntimeError, OSError) as error:  # no folder may be written to, or the disk is full
            _log.info("Compiling without a cache (%s). Set NUMBA_CACHE_DIR to keep the result.", error)
            return numba.njit(list(signatures) or None, nogil=True, **options)(function)

    return decorate
