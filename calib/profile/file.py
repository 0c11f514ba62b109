"""A profile, and its file. `docs/formats.md` describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from calib.errors import InputError, unreadable
from calib.files import staged
from calib.formats import PROFILE_FORMAT, PROFILE_VERSION
from calib.profile.rates import Kernel, KernelRates, Rates
from calib.profile.shipped import DEFAULT_PROFILE, SHIPPED_PROFILES
from calib.profile.work import linear_work
from calib.stored import StoredFile

_FIX = "Write it with `calib profile`."
# A second for one value or call. Nothing measures so, and sums of such rates stay finite.
_MOST_NANOSECONDS = 1e9
_LARGE = 1024


@dataclass(frozen=True)
class Profile:
    name: str
    """Of its file, or the one that it ships under."""
    cpu: str
    architecture: str
    saturates: bool
    """Whether 8-bit products can overflow, as on x86 without VNNI."""
    onnxruntime: str
    threads: Mapping[int, Rates]

    @property
    def description(self) -> str:
        vnni = " without VNNI" if self.saturates else " with VNNI"
        return f"{self.cpu}, {self.architecture}{vnni * (self.architecture == 'x86')}"

    def rates(self, threads: int = 1) -> Rates:
        """Between two measured counts, time goes with 1 / threads. Past the last one, nothing is known to change."""
        fewer = max(count for count in self.threads if count <= threads)
        more = min((count for count in self.threads if count >= threads), default=fewer)
        if more == fewer:
            return self.threads[fewer]
        return self.threads[fewer].towards(self.threads[more], (1 / fewer - 1 / threads) / (1 / fewer - 1 / more))

    def peak_rates(self, threads: int) -> tuple[float, float]:
        """Billions of multiplications a second in a large matrix product: in float, then in integers."""
        large = [linear_work(_LARGE, _LARGE, _LARGE, integer=integer) for integer in (False, True)]
        float_rate, integer_rate = (work.products / self.rates(threads).time([work]) for work in large)
        return float_rate, integer_rate

    def notes_for(self, threads: int) -> list[str]:
        if threads <= (most := max(self.threads)):
            return []
        return [f"The profile {self.name} has no rates past {most} threads. Run `calib profile` where you serve."]


@dataclass(frozen=True)
class _ProfileDocument:
    format: str
    version: int
    cpu: str
    architecture: str
    saturates: bool
    onnxruntime: str
    threads: dict[str, dict[str, Any]]


def load_profile(source: str | Path | None) -> Profile:
    """From a file, or by the name of one that ships with calib."""
    name = DEFAULT_PROFILE if source is None else str(source)
    file = StoredFile(SHIPPED_PROFILES.get(name, Path(name)), "a profile", _FIX)
    try:
        keys = file.parse(file.path.read_bytes(), PROFILE_FORMAT, PROFILE_VERSION)
    except OSError as error:
        fix = f"Give what `calib profile` wrote, or one of: {', '.join(SHIPPED_PROFILES)}."
        raise unreadable(name, error, fix) from error
    stored: _ProfileDocument = file.check_whole(keys, _ProfileDocument, "")
    threads = {_count(file, key): _rates(file, table, f"threads[{key!r}]") for key, table in stored.threads.items()}
    if 1 not in threads:
        raise file.invalid("threads", "there are no rates for 1 thread")
    return Profile(Path(name).name, stored.cpu, stored.architecture, stored.saturates, stored.onnxruntime, threads)


def save_profile(profile: Profile, path: Path) -> None:
    """With a line for each kernel."""
    own = [item.name for item in fields(Profile) if item.name not in ("name", "threads")]
    head = {"format": PROFILE_FORMAT, "version": PROFILE_VERSION} | {key: getattr(profile, key) for key in own}
    tables = [
        f'  "{count}": {{\n' + ",\n".join(map(_line, rates.kernels, rates.kernels.values())) + "\n  }"
        for count, rates in sorted(profile.threads.items())
    ]
    lines = [f' "{key}": {json.dumps(value)},' for key, value in head.items()]
    with staged(path) as draft:
        text = "\n".join(["{", *lines, ' "threads": {', ",\n".join(tables), " }", "}", ""])
        draft.write_text(text, encoding="utf-8", newline="")


def _line(kernel: Kernel, rates: KernelRates) -> str:
    return f'   "{kernel}": {json.dumps({key: rate for key, rate in asdict(rates).items() if rate})}'


def _count(file: StoredFile, key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 6 and not key.startswith("0")):
        raise file.invalid("threads", f"{key!r} is not a number of threads")
    return int(key)


def _rates(file: StoredFile, table: Mapping[str, Any], where: str) -> Rates:
    file.check_keys(table, [kernel.value for kernel in Kernel], where)
    kernels: dict[Kernel, KernelRates] = {}
    for kernel in Kernel:
        if kernel not in table:
            raise file.invalid(where, f"the key {kernel.value!r} is missing")
        kernels[kernel] = file.check_whole(table[kernel], KernelRates, f"{where}.{kernel}")
        rates = asdict(kernels[kernel])
        for key in (key for key, rate in rates.items() if not 0 <= rate < _MOST_NANOSECONDS):
            raise file.invalid(f"{where}.{kernel}.{key}", f"{rates[key]} is not a time in nanoseconds")
        if not any(rates.values()) and kernel is not Kernel.REORDER:  # only x86 has a layout to reorder into
            raise InputError(file.path, f"in {where}.{kernel}, every rate is 0", _FIX)
    return Rates(kernels)
