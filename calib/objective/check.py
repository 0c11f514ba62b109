"""The gate's rule: a figure passes only if its whole confidence interval is within its limit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from calib.objective.results import TaskFigure

LEAST_SAMPLES = 5
"""With fewer, there is over a 5% chance that even the worst of them is better than the median sample."""
# A hundred answers cannot show a loss of two points, even if none changed. So where a smooth figure shows that, the
# count beside it is held to the limit itself, and its interval to this many answers more.
_SPARE_ANSWERS = 5
# The gate's samples are not the search's, and the fewer they are, the more its interval varies from draw to draw. At
# this many, a plan must leave twice the room that chance takes in its own interval.
_SHAKY_SAMPLES = 40
# A count of the user's needs room for its interval. A default one needs it only for the next samples' luck.
_COUNT_ROOM, _BACKED_ROOM = 0.5, 0.75


class Outcome(StrEnum):
    PASSED = "passed"
    UNDECIDED = "undecided"
    FAILED = "failed"

    @classmethod
    def worst(cls, outcomes: Iterable["Outcome"]) -> "Outcome":
        return max(outcomes, key=list(cls).index, default=cls.PASSED)


@dataclass(frozen=True)
class Check:
    """One line of a verdict."""

    name: str
    """Unique in a report: the kind, then the output if there is one."""
    kind: str
    output: str | None
    outcome: Outcome
    detail: str
    """What was measured, against what."""
    measured: float | None = None
    limit: float | None = None
    caveat: str | None = None
    """Why it is undecided."""
    samples_needed: int | None = None
    """About how many would decide it."""
    bound: float | None = None
    """The bad end of the interval, which is what must be within the limit. None for an exact figure."""
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "passed", self.outcome is Outcome.PASSED)

    @property
    def misses(self) -> bool:
        """Whether what was measured is itself past the limit, however much of that may be chance."""
        if self.bound is None or self.measured is None or self.limit is None:
            return not self.passed
        return self.outcome is Outcome.FAILED or (self.measured - self.limit) * (self.bound - self.measured) > 0

    @property
    def is_uncomputable(self) -> bool:
        return self.outcome is Outcome.UNDECIDED and self.measured is None


@dataclass(frozen=True)
class Limit:
    kind: str
    figure: str
    """The name of the figure that it is for."""
    value: float
    is_count: bool = False
    """Whether the figure counts changed answers, which takes many samples to bound."""
    is_backed: bool = False
    """For a default count: whether a smooth figure is gated beside it."""


def count_limit(kind: str, figure: str, value: float) -> Limit:
    """A default limit on a count, for a task that also has a smooth figure."""
    return Limit(kind, figure, value, is_count=True, is_backed=True)


@dataclass(frozen=True)
class Claim:
    """That a figure is within its limit."""

    limit: Limit
    output: str | None
    figure: TaskFigure | None
    why_missing: str = "the output changed its shape, or holds NaN or infinity"

    @property
    def name(self) -> str:
        return named(self.limit.kind, self.output)[0]

    def check(self) -> Check:
        figure, limit, kind = self.figure, self.limit.value, self.limit.kind
        if figure is None or figure.value is None or figure.low is None or figure.high is None:
            is_empty = figure is not None and figure.samples == 0
            reason = "the float model finds nothing in these samples" if is_empty else self.why_missing
            return uncomputable(kind, self.output, limit, reason)
        sign, count = self._sign, figure.samples or 0
        best, worst = (figure.low, figure.high)[::sign]
        check = bounded(kind, self.output, figure.value, limit, figure.unit, digits=_digits(figure), upper=sign > 0)
        shown = [_shown(end, figure.unit, _digits(figure)) for end in (figure.low, figure.high)]
        interval = f" (95% interval {shown[0]} to {shown[1]})" * (figure.low < figure.high)
        check = replace(check, detail=check.detail + interval, bound=worst)
        if sign * (best - limit) > 0:
            return check
        if check.passed and self.limit.is_backed:
            limit += sign * 100 * _SPARE_ANSWERS / count
            if sign * (worst - self.limit.value) > 0:
                reach = f"on {count:,} samples, the interval may reach {_shown(limit, figure.unit, 1)}"
                check = replace(check, detail=f"{check.detail}; {reach}")
        if count >= LEAST_SAMPLES and sign * (worst - limit) <= 0:
            return check
        needed = self._samples_needed(limit, worst if check.passed else best)
        why = f"{count} different sample{'s' * (count != 1)} can show nothing" if count < LEAST_SAMPLES else None
        cure = f"about {needed:,} samples would settle it" if needed else "no number of samples would settle it"
        caveat = f"{why or 'the interval holds the limit'}; {cure}."
        return replace(check, outcome=Outcome.UNDECIDED, caveat=caveat, samples_needed=needed)

    def is_provable(self, seen: int, fresh: int, *, surely: bool) -> bool:
        """For the search, which has seen some samples: whether so many fresh ones are likely, or sure, to show it."""
        figure = self.figure
        if figure is None or figure.value is None or figure.low is None or figure.high is None:
            return True  # no plan mends a missing figure
        if self.limit.is_count:
            # On the search's few samples its interval is mostly chance, so the count itself gets part of the room.
            lost, room = (abs(one - 100 * (self._sign < 0)) for one in (figure.value, self.limit.value))
            return figure.value < 0 or lost <= room * (_BACKED_ROOM if self.limit.is_backed else _COUNT_ROOM)
        reach = abs((figure.high if self._sign > 0 else figure.low) - figure.value) * math.sqrt(seen / fresh)
        return (1 + surely * (1 - figure.unseen_share) * _SHAKY_SAMPLES / fresh) * reach <= self._sign * (
            self.limit.value - figure.value
        )

    @property
    def _sign(self) -> int:
        return 1 if self.figure and self.figure.worse == "higher" else -1

    def _samples_needed(self, limit: float, end: float) -> int | None:
        """Chance shrinks with the root of the samples, and the room for an unseen one with their number."""
        assert self.figure is not None and self.figure.value is not None
        count, reach, gap = self.figure.samples or 0, abs(end - self.figure.value), abs(limit - self.figure.value)
        if reach <= gap:
            return max(LEAST_SAMPLES, count + 1)
        if gap <= 1e-9 * reach:
            return None
        unseen = reach * self.figure.unseen_share * (end == (self.figure.high if self._sign > 0 else self.figure.low))
        root = (reach - unseen + math.sqrt((reach - unseen) ** 2 + 4 * gap * unseen)) / (2 * gap)
        return max(LEAST_SAMPLES, count + 1, math.ceil(count * root**2))


def needs_more_samples(checks: Sequence[Check]) -> bool:
    is_open = Outcome.worst(check.outcome for check in checks) is Outcome.UNDECIDED
    return is_open and all(check.passed or check.samples_needed for check in checks)


def with_limits(claims: Iterable[Claim], limits: Mapping[str, float]) -> list[Claim]:
    """With the user's limits, each given by a check's name or kind. One that names no check cannot be shown."""
    found, used = [], set[str]()
    for claim in claims:
        names = [name for name in (claim.name, claim.limit.kind) if name in limits]
        used.update(names)
        own = replace(claim.limit, value=limits[names[0]], is_backed=False) if names else claim.limit
        found.append(replace(claim, limit=own))
    missing = f"this model has no such check. It has {', '.join(dict.fromkeys(one.limit.kind for one in found))}"
    return found + [Claim(Limit(name, name, limits[name]), None, None, missing) for name in limits if name not in used]


def named(kind: str, output: str | None = None) -> tuple[str, str, str | None]:
    """A check's first three fields."""
    return kind if output is None else f"{kind} of {output}", kind, output


def finding(
    kind: str, output: str | None, holds: bool, detail: str, measured: float | None = None, limit: float | None = None
) -> Check:
    """A check of a fact, which leaves no doubt."""
    return Check(*named(kind, output), Outcome.PASSED if holds else Outcome.FAILED, detail, measured, limit)


def bounded(
    kind: str, output: str | None, measured: float, limit: float, unit: str, *, digits: int = 1, upper: bool = False
) -> Check:
    """A check that an exact figure is at least `limit`, or with `upper`, at most."""
    passed = measured <= limit if upper else measured >= limit
    while not passed and digits < 9 and round(measured, digits) == round(limit, digits):
        digits += 1
    # A limit that was typed is shown whole. One that was computed, as from a baseline, is rounded.
    stated = limit if float(f"{limit:.10g}") == limit else float(f"{limit:.6g}")
    detail = f"{_shown(measured, unit, digits)}, needs at {'most' if upper else 'least'} {stated:,.10g}{unit}"
    return finding(kind, output, passed, detail, measured, limit)


def uncomputable(kind: str, output: str | None, limit: float | None, reason: str) -> Check:
    """More samples of the same kind would not help, so no number of them is given."""
    return Check(*named(kind, output), Outcome.UNDECIDED, f"could not be computed: {reason}", None, limit)


def _digits(figure: TaskFigure) -> int:
    return 1 if figure.unit else 4


def _shown(value: float, unit: str, digits: int) -> str:
    return (f"{value:.3g}" if digits >= 4 and 0 < abs(value) < 1e-3 else f"{value:z,.{digits}f}") + unit
