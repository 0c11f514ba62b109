"""Measuring this machine."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnxruntime as ort

from calib.compare.timing import BusyWatch
from calib.errors import InputError
from calib.files import check_outputs, is_plain_file, not_ours
from calib.profile.cpu import architecture, cpu_name
from calib.profile.file import Profile, load_profile, save_profile
from calib.profile.measure import Stopwatch, fit_rates
from calib.progress import Progress, silent
from calib.runtime.machine import usable_cores
from calib.runtime.saturation import saturates

logger = logging.getLogger(__name__)
_DEFAULT_OUTPUT = Path("profile.json")


def profile_machine(
    output: str | Path | None = None, *, threads: Iterable[int] = (), progress: Progress = silent
) -> Profile:
    """Time ONNX Runtime's kernels on this CPU, and write their rates to `output`, by default profile.json.

    They are timed on one thread and on each count of `threads`, which are by default 2, 4, 8 and so on, and all cores.
    """
    path, cores = _DEFAULT_OUTPUT if output is None else Path(output), usable_cores()
    counts = sorted({1, *(tuple(threads) or (*(2**power for power in range(cores.bit_length())), cores))})
    for count in (count for count in counts if not 1 <= count <= cores):
        raise InputError("--serve-threads", f"{count} threads cannot be timed on {cores} cores", f"Give 1 to {cores}.")
    check_outputs([path], [])
    if output is None and os.path.lexists(path) and not _is_profile(path):
        raise not_ours([path])
    progress("Timing kernels", 0, len(counts))
    stopwatch, rates = Stopwatch(signed=architecture() == "arm"), {}
    for done, count in enumerate(counts, 1):
        watch = BusyWatch()
        rates[count] = fit_rates(stopwatch.timings(count))
        if watch.was_busy():
            logger.warning("Other work took this machine's cores, so the rates may be too slow. Measure it when idle.")
        progress("Timing kernels", done, len(counts))
    profile = Profile(path.name, cpu_name(), architecture(), saturates(), ort.__version__, rates)
    save_profile(profile, path)
    return profile


def _is_profile(path: Path) -> bool:
    with suppress(InputError):
        return is_plain_file(path) and bool(load_profile(str(path)))
    return False
