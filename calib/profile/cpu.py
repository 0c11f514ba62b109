"""What kind of CPU this process runs on."""

import platform
import re
from contextlib import suppress
from pathlib import Path


def architecture() -> str:
    name = platform.machine().lower()
    return "arm" if name.startswith(("arm", "aarch")) else "x86" if name in ("x86_64", "amd64") else name


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()
