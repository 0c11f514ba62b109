"""The time of a kernel, as a sum of what it is given to do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple


class Kernel(StrEnum):
    """Kernels that take about the same time for the same work."""

    FLOAT_CONV = auto()
    FLOAT_DEPTHWISE = auto()
    UNROLLED_CONV = auto()
    """A float convolution that has no kernel of its own, and so copies its windows into a matrix."""
    UNROLLED_DEPTHWISE = auto()
    TRANSPOSED_CONV = auto()
    FLOAT_LINEAR = auto()
    FLOAT_PRODUCT = auto()
    """Of two activations, so that nothing is packed at load."""
    FLOAT_STEP = auto()
    """One step of a recurrent layer."""
    INTEGER_CONV = auto()
    INTEGER_DEPTHWISE = auto()
    UNEVEN_CONV = auto()
    """An integer convolution whose input channels are not whole groups of four."""
    DYNAMIC_CONV = auto()
    INTEGER_LINEAR = auto()
    INTEGER_PRODUCT = auto()
    INTEGER_STEP = auto()
    BLOCKED_LINEAR = auto()
    QUANTIZE = auto()
    DYNAMIC_QUANTIZE = auto()
    DEQUANTIZE = auto()
    REORDER = auto()
    """Into or out of the memory layout of float convolutions."""
    ARITHMETIC = auto()
    INTEGER_ARITHMETIC = auto()
    DIVISION = auto()
    SIGMOID = auto()
    GELU = auto()
    SOFTMAX = auto()
    NORM = auto()
    POOL = auto()
    INTEGER_POOL = auto()
    REDUCTION = auto()
    RESIZE = auto()
    TRANSPOSE = auto()
    INTEGER_TRANSPOSE = auto()
    COPY = auto()
    VIEW = auto()
    """Changes or reads a shape, and moves no values."""


class Work(NamedTuple):
    """Counts of values, but for `products`, which are multiplications."""

    kernel: Kernel
    inputs: float = 0
    outputs: float = 0
    products: float = 0
    weights: float = 0
    calls: float = 1

    @property
    def amounts(self) -> Sequence[float]:
        """In the order of `KernelRates`."""
        return self.calls, self.inputs, self.outputs, self.products, self.weights


@dataclass(frozen=True)
class KernelRates:
    """In nanoseconds."""

    per_call: float = 0
    per_input: float = 0
    per_output: float = 0
    per_product: float = 0
    per_weight: float = 0


@dataclass(frozen=True)
class Rates:
    """At one number of threads."""

    kernels: Mapping[Kernel, KernelRates]

    def time(self, works: Iterable[Work]) -> float:
        """In nanoseconds."""
        total = 0.0
        for work in works:
            rates = self.kernels[work.kernel]
            total += work.calls * rates.per_call + work.inputs * rates.per_input + work.outputs * rates.per_output
            total += work.products * rates.per_product + work.weights * rates.per_weight
        return total

    def in_batches(self, size: int) -> "Rates":
        """For one sample of a batch, which shares each call and each reading of the weights with the others."""
        return Rates(
            {
                kernel: replace(rates, per_call=rates.per_call / size, per_weight=rates.per_weight / size)
                for kernel, rates in self.kernels.items()
            }
        )

    def towards(self, other: "Rates", share: float) -> "Rates":
        def between(own: KernelRates, theirs: KernelRates) -> KernelRates:
            return KernelRates(*(a + share * (b - a) for a, b in zip(astuple(own), astuple(theirs), strict=True)))

        return Rates({kernel: between(rates, other.kernels[kernel]) for kernel, rates in self.kernels.items()})
