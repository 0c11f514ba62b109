"""How a check's figure follows the error, and which flag sets its limit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from calib.objective.check import LEAST_SAMPLES, Check, Outcome
from calib.objective.checks import SKILL_LIMIT
from calib.report import wording
from calib.report.report import Report

COSTS = ("speed-up", "size", "baseline size", "memory")
RUNS_ON = "runs on "
_NOT_ACCURACY = (*COSTS, "weights", "batches", SKILL_LIMIT.kind)
# These counts' intervals narrow as the scores move less, so a closer model needs fewer samples.
_SEEN_IN_MARGINS = ("agreement", "top-1 drop")
# What is asked for where a figure's link to the error is unknown: half the error's amplitude.
_GUESS_DB = 6.0
# The gate's samples are not the search's. A count of changed answers varies more between them than an energy does.
_SMOOTH_MARGIN_DB, _COUNTED_MARGIN_DB = 1.0, 6.0
# Two timings of one model differ by up to about this share, and two builds' sizes by far less than this one.
_SPEED_ROOM, _SIZE_ROOM = 0.15, 0.01


@dataclass(frozen=True)
class _Scale:
    unit: str
    perfect: float | None = None
    """The figure of an exact model. None for one in decibels."""
    db_per_decade: float = 10
    """10 if its distance from perfect grows with the error's energy, and 20 if with its amplitude."""
    is_counted: bool = False


_DECIBELS, _SHARE, _POINTS = _Scale(" dB"), _Scale("%", 100, 20, True), _Scale(" points", 0, 20, True)
_SCALES = {
    **dict.fromkeys(("sqnr", "variation", "correction", "spectrum"), _DECIBELS),
    **dict.fromkeys(("agreement", "same top token", "detections kept", "first kept", "entries kept"), _SHARE),
    **dict.fromkeys(("estimated drop", "estimated IoU drop", "top-1 drop", "score drop"), _POINTS),
    **dict.fromkeys(("similarity", "rank correlation"), _Scale("%", 100)),
    "box overlap": _Scale("%", 100, 20),
    **dict.fromkeys(("words changed", "broken texts", "new detections"), _Scale("%", 0, 20, True)),
    "cosine": _Scale("", 1),
    **dict.fromkeys(("error", "margin shift", "rare classes", "score shift", "other columns"), _Scale("%", 0, 20)),
    **dict.fromkeys(("kl", "kl in decoding"), _Scale("", 0)),
    "perplexity rise": _Scale("%", 0),
    "metric loss": _Scale("", 0, 20, True),
    "spectral distance": _Scale(" dB", 0, 20),
}
# A check's kind, with the field of `Thresholds` that limits it and the decimals to state a limit in.
_LIMITS = {
    "sqnr": ("min_sqnr", 0),
    "cosine": ("min_cosine", 8),
    "agreement": ("min_agreement", 1),
    "top-1 drop": ("max_drop", 1),
    "score drop": ("max_drop", 1),
    "kl": ("max_kl", 12),
    "kl in decoding": ("max_kl", 12),
    "perplexity rise": ("max_perplexity_rise", 1),
    "same top token": ("min_agreement", 1),
    "metric": ("metric_bound", 4),
    "metric loss": ("max_metric_loss", 4),
    "speed-up": ("min_speedup", 2),
    "size": ("max_size", 0),
    "memory": ("max_memory", 0),
}


def _scale(check: Check) -> _Scale | None:
    return _SCALES.get(check.kind.removeprefix("baseline "))


def _to_show(check: Check) -> float | None:
    """What has to be within the limit: the bad end of the interval, where there is one."""
    return check.measured if check.bound is None else check.bound


def shortfall_db(check: Check, samples: int) -> float:
    """How much less error a failed check needs."""
    scale, found = _scale(check), _to_show(check)
    if scale is None or found is None or check.limit is None:
        return _GUESS_DB
    if scale.perfect is None:
        return check.limit - found
    now, allowed = abs(found - scale.perfect), abs(check.limit - scale.perfect)
    if scale.is_counted and scale.unit:
        allowed = max(allowed, 50 / samples)  # half a sample is as good as none
    return scale.db_per_decade * math.log10(now / allowed) if now > allowed > 0 else _GUESS_DB


def accuracy_checks(report: Report) -> list[Check]:
    """Those that follow the model's error. No plan makes a figure computable, or makes up for too few samples."""
    return [
        check
        for check in report.checks
        if check.kind not in _NOT_ACCURACY
        and not check.kind.startswith(RUNS_ON)
        and not check.is_uncomputable
        and not _lacks_only_samples(report, check)
    ]


def _lacks_only_samples(report: Report, check: Check) -> bool:
    """Whether even an exact model would be undecided."""
    if check.outcome is not Outcome.UNDECIDED:
        return False
    if check.samples_needed == LEAST_SAMPLES and not check.misses:
        return True
    scale = _scale(check)
    if scale is None or scale.perfect is None or not (scale.is_counted and scale.unit) or check.limit is None:
        return False
    if check.kind in _SEEN_IN_MARGINS and not all(output.discrete for output in report.comparison.outputs):
        return False
    # The end of the 95% interval when no answer changed. A default limit has room for it, and the user's has not.
    unseen = 100 * (1 - 0.025 ** (1 / report.comparison.samples))
    return _is_users(report, check) and abs(check.limit - scale.perfect) < unseen


def tightest(report: Report) -> tuple[Check, float] | None:
    """The check that limits the error most, and how much less error it needs: negative if there is room for more."""
    checks, samples = accuracy_checks(report), report.comparison.samples
    needs = [(check, shortfall_db(check, samples)) for check in checks if not check.passed]
    needs = needs or [(check, -room) for check in checks if (room := _room_db(check)) is not None]
    return max(needs, key=lambda need: need[1], default=None)


def _room_db(check: Check) -> float | None:
    """How much more error a check that passed could take. None if that does not follow from its figure."""
    scale, found = _scale(check), _to_show(check)
    if scale is None or found is None or check.measured is None or check.limit is None:
        return None
    if scale.perfect is None:
        return found - check.limit
    allowed = check.limit - scale.perfect
    # A count with a smooth figure beside it passes with its interval past the limit.
    now = (found if abs(found - scale.perfect) <= abs(allowed) else check.measured) - scale.perfect
    return scale.db_per_decade * math.log10(allowed / now) if now * allowed > 0 else None


def margin_db(check: Check) -> float:
    scale = _scale(check)
    return _COUNTED_MARGIN_DB if scale is None or scale.is_counted else _SMOOTH_MARGIN_DB


def expected_figure(check: Check, gain_db: float) -> str | None:
    """What the check would measure with so much less error."""
    scale = _scale(check)
    if scale is None or check.measured is None:
        return None
    if scale.perfect is None:
        return f"{check.measured + gain_db:.1f}{scale.unit}"
    distance = (check.measured - scale.perfect) * 10 ** (-gain_db / scale.db_per_decade)
    distance = max(-100, min(100, distance)) if scale.is_counted and scale.unit else distance
    return f"{scale.perfect + float(f'{distance:.2g}'):z.10g}{scale.unit}"


@dataclass(frozen=True)
class LooserLimits:
    flags: tuple[str, ...]
    words: str
    """What they change, as in "the limit on SQNR of y from 90 dB to 41 dB"."""


def limits_within_reach(report: Report, checks: Iterable[Check]) -> LooserLimits | None:
    """Limits under which this model would pass these checks. None unless the user chose one of their limits."""
    loosest: dict[tuple[str, str], tuple[float, Check]] = {}
    is_users = bool(report.thresholds.cost_flags)
    for check in checks:
        (name, digits), found = _LIMITS.get(check.kind, ("", 0)), _to_show(check)
        if found is None or check.limit is None or check.kind.startswith("baseline "):
            return None
        if (is_own := _is_for_one_output(report, name)) or getattr(report.thresholds, name, None) is not None:
            key = f"--{name.replace('_', '-')}", f"{check.output}=" if is_own else ""
        elif check.bound is not None:
            key, digits = ("--set-limit", f"{check.kind}="), max(digits, 1)
        else:
            return None
        is_users |= _is_users(report, check)
        is_upper = found > check.limit
        entry = _with_room(name, found, digits, is_upper=is_upper), check
        loosest[key] = (max if is_upper else min)(entry, loosest.get(key, entry), key=lambda one: one[0])
    flags = (word for (flag, of), (value, _) in loosest.items() for word in (flag, f"{of}{typed(flag, value)}"))
    changes = (
        f"on {wording.check_name(check)} from {_stated(check, check.limit or 0)} to {_stated(check, value)}"
        for value, check in loosest.values()
    )
    return LooserLimits(tuple(flags), f"the limit {', and '.join(changes)}") if is_users and loosest else None


def _is_for_one_output(report: Report, limit: str) -> bool:
    return any(getattr(limits, limit, None) is not None for limits in report.thresholds.outputs.values())


def _is_users(report: Report, check: Check) -> bool:
    name, limits = _LIMITS.get(check.kind, ("", 0))[0], report.thresholds
    is_named = bool({check.kind, check.name} & limits.limits.keys())
    return is_named or _is_for_one_output(report, name) or getattr(limits, name, None) is not None


def _stated(check: Check, value: float) -> str:
    if check.kind in ("size", "memory"):
        return wording.size(round(value))
    scale = _scale(check)
    return f"{value:.10g}{scale.unit if scale else 'x' * (check.kind == 'speed-up')}"


def _with_room(limit: str, value: float, digits: int, *, is_upper: bool) -> float:
    if limit == "min_speedup":
        value *= 1 - _SPEED_ROOM
    elif limit in ("max_size", "max_memory"):
        value *= 1 + _SIZE_ROOM
    elif limit in ("min_cosine", "max_kl") and (distance := abs(value - (limit == "min_cosine"))):
        digits = min(digits, 1 - math.floor(math.log10(distance)))  # two digits of the distance from perfect
    rounded: float = (math.ceil if is_upper else math.floor)(value * 10**digits) / 10**digits
    return rounded


def typed(flag: str, value: float) -> str:
    if flag not in ("--max-size", "--max-memory"):
        return f"{value:.10g}"
    return f"{math.ceil(value / 1e5) / 10:g}MB" if value >= 1e7 else f"{math.ceil(value / 1e3)}kB"
