"""The figures and the checks of two systems' texts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calib.objective.check import Check, bounded, named, uncomputable
from calib.objective.results import KL, POINTS_LOST, TaskFigure, TaskResult
from calib.objective.score_checks import check_figure, check_points_lost, check_standard
from calib.objective.tasks.task import DEFAULT_DROP, HEALTHY_DROP, Standard, mean_figure
from calib.objective.tasks.words import CHANGED, WORDS_STANDARD, Texts, text_examples, text_figures
from calib.objective.thresholds import Thresholds
from calib.seq2seq.measure import Written

TEXT = "text"
"""What reports and metrics call the system's one output."""
# A text that starts to repeat itself widens the interval so far that chance would excuse anything.
_NEVER_EXCUSED = 2 * WORDS_STANDARD.limit
# What the search's own aim gives. At this divergence only tokens that were about as likely trade places.
_HARMLESS_KL = 0.002
# A model that transcribes is sure of most tokens, so its divergence is about the share of chance that moves to wrong
# ones. On clear recordings that changes few words, and on hard ones many, so it is held to the points a score may lose.
_KL_STANDARD = Standard("kl", KL, limit=DEFAULT_DROP / 100, healthy=HEALTHY_DROP / 100)


def assess(written: Sequence[Written], texts: Sequence[Texts]) -> TaskResult:
    divergence = mean_figure(KL, [(one.divergence, one.compared) for one in written])
    figures, examples = (*text_figures(texts), divergence), tuple(text_examples(texts))
    return TaskResult("transcript", (TEXT,), "an encoder and a decoder write it together", figures, examples)


def check_texts(written: Sequence[Written], result: TaskResult, limits: Thresholds, *, scored: bool) -> Iterator[Check]:
    """Any limit on accuracy replaces the default ones. `scored` says that a metric does."""
    invalid = [one.sample for one in written if not one.is_valid]
    fault = f"{len(invalid):,} of {len(written):,} samples, first {invalid[0]}" if invalid else None
    detail = f"{fault}: its logits hold NaN or infinity, or have another shape" if fault else "no NaN or infinity"
    yield Check(*named("validity", TEXT), not invalid, detail)
    figures = {figure.name: figure for figure in result.figures}
    if limits.min_agreement is not None:
        yield _agreement(figures[CHANGED], limits.min_agreement)
    if limits.max_drop is not None:
        yield check_points_lost(TEXT, figures.get(POINTS_LOST, TaskFigure(POINTS_LOST, None)), limits.max_drop)
    if limits.max_kl is not None:
        yield check_figure("kl", TEXT, figures[KL], limits.max_kl, upper=True)
    if not scored and limits.min_agreement is limits.max_drop is limits.max_kl is None:
        yield _words_changed(figures[CHANGED], figures[KL])
        yield check_standard(_KL_STANDARD, TEXT, figures[KL], _KL_STANDARD.limit)


def near_tie_notes(result: TaskResult) -> Iterator[str]:
    figures = {figure.name: figure for figure in result.figures}
    if _parts_at_near_ties(figures[CHANGED], figures[KL]):
        yield (
            "Many words changed, but the texts part only where the float model finds two tokens about as likely. "
            "Read the examples in an HTML report, and add --min-agreement if you need the same words."
        )


def _parts_at_near_ties(changed: TaskFigure, divergence: TaskFigure) -> bool:
    """A summary or a caption can go many ways, and never comes back after one swap."""
    return (
        (changed.value or 0) > WORDS_STANDARD.limit and divergence.high is not None and divergence.high <= _HARMLESS_KL
    )


def _words_changed(changed: TaskFigure, divergence: TaskFigure) -> Check:
    if changed.value is None:
        return _no_words(WORDS_STANDARD.kind, WORDS_STANDARD.limit)
    if _parts_at_near_ties(changed, divergence):
        detail = f"{changed.value:.1f}%, but the texts part only at near ties: KL divergence is {divergence.value:.2g}"
        return Check(*named(WORDS_STANDARD.kind, TEXT), True, detail, changed.value)
    judged = replace(changed, low=None) if changed.value > _NEVER_EXCUSED else changed
    return check_standard(WORDS_STANDARD, TEXT, judged, WORDS_STANDARD.limit)


def _agreement(changed: TaskFigure, limit: float) -> Check:
    if changed.value is None or changed.low is None or changed.high is None:
        return _no_words("agreement", limit)
    kept, low, high = (max(100 - share, 0) for share in (changed.value, changed.high, changed.low))
    caveat = f"the 95% interval is {low:.1f} to {high:.1f}%; more samples would settle it."
    return replace(bounded("agreement", TEXT, kept, limit, "%"), caveat=caveat if low < limit <= high else None)


def _no_words(kind: str, limit: float) -> Check:
    return uncomputable(kind, TEXT, limit, "the float model wrote no word for any sample")
