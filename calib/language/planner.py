"""From a recipe and statistics to a plan."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from calib.language.encode import Hessians, Weights, encode, rotated_sources
from calib.language.matrices import Matrix
from calib.language.mix import fit
from calib.language.plan import Choice, Plan
from calib.language.recipe import Recipe, recipe_for
from calib.language.rotation import Rotation
from calib.language.rounding import Format, Rounded
from calib.language.sensitivity import Sensitivity
from calib.language.statistics import Source
from calib.options import Options
from calib.progress import Progress

# Fewer leave the widest layers' second moments mostly guessed.
_ENOUGH_TOKENS = 4096


@dataclass(frozen=True)
class Measurements:
    moments: Hessians
    worth_rotating: frozenset[str]
    sensitivity: Sensitivity | None


class Planner:
    """`size_of` gives the bytes that the model takes on disk with some weights."""

    def __init__(
        self, matrices: list[Matrix], options: Options, most_bytes: int | None, size_of: Callable[[Weights], int]
    ) -> None:
        self._matrices, self._most_bytes, self._size_of = matrices, most_bytes, size_of
        self._recipe: Recipe = recipe_for(matrices, options, mixed=False)
        every_source = {matrix.source for matrix in matrices}
        if most_bytes is not None and self._size(every_source, self._recipe.largest) > most_bytes:
            self._recipe = recipe_for(matrices, options, mixed=True)
            smallest = {name: ladder[0] for name, ladder in self._recipe.ladders.items()}
            if self._size((), smallest) > most_bytes:  # there is nothing to choose, and so nothing to measure
                self._recipe = replace(self._recipe, ladders={name: (form,) for name, form in smallest.items()})

    @property
    def may_use_4_bits(self) -> bool:
        return any(ladder[0].bits == 4 for ladder in self._recipe.ladders.values())

    @property
    def needs_newer_kernels(self) -> bool:
        """Whether it may choose 8 bits in blocks."""
        return any(form.block and form.bits == 8 for ladder in self._recipe.ladders.values() for form in ladder)

    @property
    def blocked(self) -> list[Matrix]:
        """The matrices that may have blocks."""
        return [m for m in self._matrices if any(form.block for form in self._recipe.ladders.get(m.name, ()))]

    @property
    def undecided(self) -> list[Matrix]:
        """Those whose sensitivity the plan needs."""
        return [matrix for matrix in self._matrices if len(self._recipe.ladders.get(matrix.name, ())) > 1]

    def plan(self, model: Source, measured: Measurements, threads: int, progress: Progress) -> Plan:
        formats, ladders, worth = self._recipe.largest, self._recipe.ladders, measured.worth_rotating
        moments, sensitivity = measured.moments, measured.sensitivity
        if self.undecided and sensitivity and self._most_bytes is not None:
            formats = fit(self._matrices, ladders, sensitivity, self._most_bytes, partial(self._size, worth))
        layers = {}
        for name in (matrix.name for matrix in self._matrices):
            reason = self._recipe.reasons.get(name, "")
            if sensitivity and len(ladders.get(name, ())) > 1:
                reason = f"at 4 bits, it alone adds {sensitivity.harm(name):.2g} to the KL divergence"
            layers[name] = Choice.of(formats.get(name), reason)
        few = f"Calibrated on only {moments.tokens:,} tokens. Give {_ENOUGH_TOKENS:,} or more for 4 bits to do well."
        notes = (few,) if moments.tokens < _ENOUGH_TOKENS and any(f.bits == 4 for f in formats.values()) else ()
        # The threads are ours, and one BLAS thread gives the same sums on any number of cores.
        with threadpool_limits(1):
            weights = encode(self._matrices, formats, worth, moments, threads, progress)
        return Plan.of(model, layers, weights, self._matrices, notes)

    def _size(self, worth_rotating: Collection[str], formats: Mapping[str, Format]) -> int:
        """With blank weights, which take the room of real ones."""
        generator, sources = np.random.default_rng(0), rotated_sources(self._matrices, formats, worth_rotating)
        rounded = {m.name: Rounded.blank(formats[m.name], *m.shape) for m in self._matrices if m.name in formats}
        widths = {matrix.source: matrix.shape[1] for matrix in self._matrices if matrix.source in sources}
        rotations = {source: Rotation(generator.random(width, np.float32)) for source, width in widths.items()}
        return self._size_of(Weights(rounded, rotations))


def describe(plan: Plan) -> list[str]:
    """What the report says of the weights."""
    counts: Counter[Format] = Counter()
    for rounded in plan.weights.rounded.values():
        counts[rounded.format] += rounded.codes.size
    parts, total = [(count, f"at {form}") for form, count in counts.items()], counts.total() + plan.float_weights
    parts += [(plan.float_weights, "in float")] * (round(100 * plan.float_weights / total) > 0)
    shares = ", ".join(f"{count / total:.0%} {words}" for count, words in sorted(parts, reverse=True))
    ops = dict.fromkeys("MatMulNBits" if form.block else "MatMulIntegerToFloat" for form in counts)
    least = "4" if any(form.block and form.bits == 8 for form in counts) else "3, and on WebGPU 4"
    return [
        f"Weights: {shares}. They run on ONNX Runtime's own {' and '.join(ops)}, which other runtimes may lack. "
        f"In a browser they need at least transformers.js {least}."
    ]
