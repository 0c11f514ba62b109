"""Where work may run."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from calib.errors import InputError

CPU_PROVIDER = "CPUExecutionProvider"


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


@dataclass(frozen=True)
class Machine:
    threads: int = field(default_factory=usable_cores)
    provider: str = CPU_PROVIDER
    """An ONNX Runtime execution provider."""
    scheduler: str | None = None
    """The address of a Dask scheduler that collection, the search and comparison are spread over."""

    def __post_init__(self) -> None:
        if self.threads < 1:
            raise InputError("--threads", f"{self.threads} is not a number of threads", "Give 1 or more.")
