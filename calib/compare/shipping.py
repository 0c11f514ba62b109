"""Judging the quantized model on the runtime that it ships on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.compare.interface import convert_ports
from calib.compare.runner import Runner
from calib.data.dataset import Dataset, Run, Sample
from calib.errors import InputError
from calib.graph.files import load_model
from calib.numerics.schemes import MASK_MAGNITUDE
from calib.objective.check import Check, finding
from calib.objective.intervals import decibels
from calib.profile.cpu import architecture
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.providers import EXTRAS, build_clash, is_installed, resolve_provider
from calib.runtime.session import OnDemand, RuntimeRefusal, unpack
from calib.runtime.shipped import RUNTIMES, Loader, Shipped, shipping_runtime
from calib.runtime.values import as_array
from calib.targets.table import marked_target

# An emulator takes seconds or minutes for a sample, so more than the first are tried only while it looks worse.
_LEAST_SAMPLES, _MOST_SAMPLES = 2, 8
_SIMILAR_DB = 3.0
# Two healthy runtimes round differently. With one number in each of 8 samples, chance gives this gap 1 time in 500.
_BROKEN_DB = 10.0
# Parts that stay in float run in float16 on an NPU, so it cannot follow the CPU far beyond this.
_AMPLE_DB = 40.0


@dataclass
class ShippedRunner(Runner):
    runtime: Loader | None = None
    shipped: OnDemand[Shipped] = field(default_factory=OnDemand, init=False)

    def run(self, sample: Sample) -> dict[str, Any]:
        return convert_ports(self.shipped.get(self._ship).run(self.feed(sample)), self.ports, "output")

    @property
    def notes(self) -> Sequence[str]:
        """For the report, once it has run and until it is closed."""
        return self.shipped.loaded.notes if self.shipped.loaded else ()

    def _ship(self) -> Shipped:
        assert self.runtime is not None
        return self.runtime(load_model(self.source) if isinstance(self.source, Path) else unpack(self.source))

    def __call__(self, sample: Sample) -> dict[str, Any]:
        try:
            return self.run(sample)
        except RuntimeRefusal as error:
            cause = f"{self.provider} cannot run it ({error})"
            raise InputError(self.shown_path, cause, "Check it with `calib inspect --target`.") from error

    def close(self) -> None:
        super().close()
        self.shipped.close()


class Shipping:
    """`runner` stands in for `plain` wherever accuracy is measured. Timing and tracing keep `plain`."""

    def __init__(self, graph: ir.Model, plain: Runner) -> None:
        runtime, target = shipping_runtime(graph, plain.provider), marked_target(graph.metadata_props)
        self.runner = _with_runtime(plain, runtime) if runtime else plain
        self._elsewhere = target.name if target and target.architecture != architecture() else None
        self._provider, self._unproven = resolve_provider(plain.provider), None
        if target and target.provider != self._provider:
            self._unproven = target.provider

    def finish(self, reference: Run, samples: Dataset) -> tuple[tuple[Check, ...], list[str]]:
        """The checks and the notes to add to the report. Call it before `runner` is closed."""
        notes = [*filter(None, [build_clash()])]
        if isinstance(self.runner, ShippedRunner):
            if self.runner.shipped.loaded is None:  # it ran on a cluster's workers
                self.runner(next(iter(samples)))
            notes += self.runner.notes
        if self._provider in EXTRAS:
            notes.append("Speed, kernels and each layer's error were measured in ONNX Runtime on this CPU.")
        elif self._elsewhere and self._provider == CPU_PROVIDER:
            notes.append(f"Latency was timed in ONNX Runtime on this CPU. Time it again on {self._elsewhere}.")
        if self._unproven is None:
            return (), notes
        if not is_installed(self._unproven):
            fix = f'`pip install "onnx-calib[{self._unproven}]"`'
            return (), [*notes, f"It has not run on {self._unproven}. After {fix}, calib tries it there."]
        check, more = self._spot_check(self._unproven, reference, samples)
        return (check,), notes + more

    def _spot_check(self, provider: str, reference: Run, samples: Dataset) -> tuple[Check, list[str]]:
        """Whether the target's runtime does about as well as the CPU, on which the other checks were made."""
        there, kind = _with_runtime(self.runner, RUNTIMES[provider]), f"runs on {provider}"
        energies: defaultdict[str, np.ndarray[Any, Any]] = defaultdict(lambda: np.zeros(3))
        count, gap, here_db, there_db = 0, 0.0, 0.0, 0.0
        for sample in samples.spread(_MOST_SAMPLES):
            try:
                results = reference(sample), self.runner(sample), there.run(sample)
            except RuntimeRefusal as error:
                return finding(kind, None, False, f"it does not run there: {error}"), []
            for name in results[0]:
                energies[name] += _energies(*(as_array(result[name])[0] for result in results))
            count += 1
            figures = ((decibels(signal, near), decibels(signal, far)) for signal, near, far in energies.values())
            gap, here_db, there_db = max((min(near, _AMPLE_DB) - far, near, far) for near, far in figures)
            if count >= _LEAST_SAMPLES and gap <= _SIMILAR_DB:
                break
        detail = f"{there_db:.1f} dB there and {here_db:.1f} dB on the CPU, on {count} samples"
        notes = list(there.notes)
        if gap > _SIMILAR_DB:
            notes.append(f"It is less accurate on {provider} than here. Gate it there with --provider {provider}.")
        return finding(kind, None, gap <= _BROKEN_DB, detail, there_db, min(here_db, _AMPLE_DB) - _BROKEN_DB), notes


def _with_runtime(plain: Runner, runtime: Loader) -> ShippedRunner:
    return ShippedRunner(
        **{item.name: getattr(plain, item.name) for item in fields(Runner) if item.init}, runtime=runtime
    )


def _energies(wanted: np.ndarray[Any, Any], *others: np.ndarray[Any, Any]) -> list[float]:
    """Of the float model's output, and of each other's error. Zeros where the CPU's run cannot be compared."""
    if wanted.dtype.kind != "f" or others[0].shape != wanted.shape:
        return [0.0] * (1 + len(others))
    plain = np.abs(wanted.astype(np.float64)) < MASK_MAGNITUDE
    signal = wanted[plain].astype(np.float64)
    errors = [signal - other[plain] if other.shape == wanted.shape else signal for other in others]
    return [float(np.sum(values**2)) for values in (signal, *errors)]
