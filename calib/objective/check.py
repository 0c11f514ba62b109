"""One line of a verdict."""

from dataclasses import dataclass, replace

_UNCOMPUTABLE = "could not be computed"
_EXCUSE = "but so few samples cannot rule out chance"


@dataclass(frozen=True)
class Check:
    name: str
    """Unique in a report: the kind, then the output if there is one."""
    kind: str
    output: str | None
    passed: bool
    detail: str
    """What was measured, against what."""
    measured: float | None = None
    limit: float | None = None
    caveat: str | None = None
    """Set when the samples are too few to be sure of the result."""
    samples_needed: int | None = None

    @property
    def is_uncomputable(self) -> bool:
        return self.detail.startswith(_UNCOMPUTABLE)

    @property
    def is_excused(self) -> bool:
        return self.detail.endswith(_EXCUSE)


def named(kind: str, output: str | None = None) -> tuple[str, str, str | None]:
    """A check's first three fields."""
    return kind if output is None else f"{kind} of {output}", kind, output


def bounded(
    kind: str, output: str | None, measured: float, limit: float, unit: str, *, digits: int = 1, upper: bool = False
) -> Check:
    """A check that `measured` is at least `limit`, or with `upper`, at most."""
    passed = measured <= limit if upper else measured >= limit
    while not passed and digits < 9 and round(measured, digits) == round(limit, digits):
        digits += 1
    figure = f"{measured:.3g}" if digits >= 4 and 0 < abs(measured) < 1e-3 else f"{measured:z,.{digits}f}"
    # A limit that was typed is shown whole. One that was computed, as from a baseline, is rounded.
    stated = limit if float(f"{limit:.10g}") == limit else float(f"{limit:.6g}")
    detail = f"{figure}{unit}, needs at {'most' if upper else 'least'} {stated:,.10g}{unit}"
    return Check(*named(kind, output), passed, detail, measured, limit)


def doubted(check: Check, low: float, high: float, unit: str, needed: int | None) -> Check:
    """The check with a caveat that its confidence interval is too wide, and how many samples would narrow it."""
    cure = f"about {needed:,} samples would settle it" if needed else "no number of samples settles this limit"
    return replace(check, caveat=f"the 95% interval is {low:.1f} to {high:.1f}{unit}; {cure}.", samples_needed=needed)


def excused(check: Check) -> Check:
    """Passed, although the measured value misses a limit that nobody chose."""
    if check.passed:
        return check
    return replace(check, passed=True, detail=f"{check.detail}, {_EXCUSE}")


def uncomputable(kind: str, output: str | None, limit: float | None, reason: str) -> Check:
    return Check(*named(kind, output), False, f"{_UNCOMPUTABLE}: {reason}", None, limit)
