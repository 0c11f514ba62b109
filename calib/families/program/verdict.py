"""The figures and checks of a program's answers, field by field."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from calib.data.dataset import Label, Sample
from calib.errors import import_extra
from calib.families.program.answers import Media
from calib.families.program.fields import Field, Pairs
from calib.families.program.findings import Findings, settings_for, without_foreign_limits
from calib.objective.check import LEAST_SAMPLES, Check, Claim, Limit, count_limit, finding, with_limits
from calib.objective.checks import label_claims
from calib.objective.expected import Array, Expected, energy
from calib.objective.intervals import KEPT, POINTS, SHARE, estimate
from calib.objective.labels import skill
from calib.objective.options import CompareOptions
from calib.objective.resolve import Request
from calib.objective.results import AGREEMENT, POINTS_LOST, Example, TaskFigure, TaskResult
from calib.objective.tasks.words import DECODER_LIMITS, FRAME_LIMITS, Texts, text_examples, text_figures, words
from calib.objective.thresholds import OutputThresholds, Thresholds

ENTRIES, SCORE_SHIFT, RIGHT = "Entries kept", "Score shift", "Right answers"
# As for the first of a shortlist, the entries of one, and a detector's scores.
_CHOICE_LIMIT = count_limit("agreement", AGREEMENT, 90.0)
_ENTRIES_LIMIT = count_limit("entries kept", ENTRIES, 80.0)
_SCORE_LIMIT = Limit("score shift", SCORE_SHIFT, 12.0)
# Not words, of which one lost space changes two. About half of these were wrong before, so this costs two points.
CHARACTER_LIMIT = count_limit("characters changed", "Characters changed", 4.0)
_SCORES = re.compile(r"score|conf|prob|^number \d+$|numbers$", re.IGNORECASE)
# Up to this many words are a name, which is right or wrong as a whole.
_LONGEST_CHOICE = 4
# A field is left out if chance alone takes a tenth of what the gate allows: of its variation, or of its words.
_CHANCE_ENERGY, _CHANCE_WORDS = 0.002, 0.01
_ROUNDING_ENERGY = 1e-8
_TIMES = re.compile(r"time|sec|elapsed|latency|duration|took|speed|rtf|(^|[._])m?s$|^number \d+$", re.IGNORECASE)
# A picture with no more levels than this is a map of classes.
_MOST_LEVELS = 32
_LEAST_SIDE, _EXAMPLES, _STUDIED_FILES = 16, 5, 32


def varying(fields: Mapping[str, Field]) -> list[str]:
    """The fields in which two float runs differ."""
    return [name for name, field in fields.items() if _varies(name, field)]


def _varies(name: str, field: Field) -> bool:
    if any(lost for pairs in field.entries.values() for lost, _ in pairs):
        return True
    texts = [(str(before).split(), str(after).split()) for pairs in field.words.values() for before, after in pairs]
    changed = sum(sum(map(str.__ne__, *pair)) + abs(len(pair[0]) - len(pair[1])) for pair in texts)
    if changed > _CHANCE_WORDS * sum(len(before) for before, _ in texts):
        return True
    arrays = [[_values(side) for side in pair] for pairs in field.numbers.values() for pair in pairs]
    if not arrays or any(before.shape != after.shape for before, after in arrays):
        return bool(arrays)
    before, after = (_finite(np.concatenate([pair[side].ravel() for pair in arrays])) for side in (0, 1))
    # On a quiet machine a time hardly varies, and yet the quantized run changes it.
    allowed = _ROUNDING_ENERGY if _TIMES.search(name) else _CHANCE_ENERGY
    return bool(before.size) and energy(after - before) > allowed * energy(before - before.mean())


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)


def _values(value: Media | Array) -> Array:
    return value.values if isinstance(value, Media) else value


@dataclass(frozen=True)
class AnswerJudge:
    files: Sequence[Sample]
    thresholds: Thresholds
    options: CompareOptions
    reads_own_words: bool
    """Whether a decoder writes the texts, so that one changed word changes those after it."""
    is_backed: bool
    """Whether the graphs' own outputs give smooth figures beside the counts."""

    def judge(self, fields: Mapping[str, Field]) -> Findings:
        limits = settings_for(self.thresholds.outputs, fields)
        gated = {name: one for name, one in fields.items() if not limits.get(name, OutputThresholds()).ignore}
        labelled, parts = self._labelled(gated), list[Findings]()
        has_words = any(not _is_blank(one) for f in gated.values() for own in f.words.values() for one, _ in own)
        for name, field in sorted(gated.items(), key=lambda item: (item[0] != labelled, not item[1].words)):
            asked = limits.get(name, OutputThresholds())
            if asked.min_agreement is None and not has_words and not _are_scores(name, field.numbers):
                asked = replace(asked, min_agreement=self.thresholds.min_agreement)
            labels = [file.label if name == labelled else None for file in self.files]
            if _is_evidence(field.words, [pair for pairs in field.words.values() for pair in pairs]):
                parts.append(self._words(name, field.words, asked, labels))
            if _is_evidence(field.numbers, [[*map(_values, p)] for ps in field.numbers.values() for p in ps]):
                parts.append(self._numbers(name, field.numbers, asked, labels))
        parts += [self._entries(name, field.entries) for name, field in gated.items() if _has_entries(name, field)]
        return sum(parts, Findings())

    def _labelled(self, fields: Mapping[str, Field]) -> str | None:
        """The field that the labels are for: the one that has most of their words, or else the first of numbers."""
        if self.options.label_output or all(file.label is None for file in self.files):
            return self.options.label_output

        def shared(name: str) -> float:
            sides = ((self.files[at].label, _text(pairs, 0)) for at, pairs in fields[name].words.items())
            return sum(_overlap(str(label), text) for label, text in sides)

        best, numeric = max(fields, key=shared, default=None), [name for name in fields if fields[name].numbers]
        has_numbers = numeric and not any(isinstance(file.label, str) for file in self.files)
        return numeric[0] if has_numbers and best is not None and not shared(best) else best

    def _words(self, name: str, pairs: Pairs, asked: OutputThresholds, labels: Sequence[Label]) -> Findings:
        texts = [
            Texts(self.files[at].name, _text(own, 0), _text(own, 1), None if labels[at] is None else str(labels[at]))
            for at, own in pairs.items()
        ]
        trimmed = _without_boilerplate(texts)
        is_choice = all(len(words(str(one[0]))) <= _LONGEST_CHOICE for own in pairs.values() for one in own)
        is_choice |= all(len(words(one.float_text)) <= _LONGEST_CHOICE for one in trimmed)
        if is_choice:
            figures, examples = _choice_figures(pairs, trimmed), _changed_examples(texts)
            limits: Sequence[Limit] = [_CHOICE_LIMIT]
            task, reason = "discrete", "it is a name or a whole number"
        else:
            figures, examples = text_figures(trimmed, np.arange(len(texts))), text_examples(texts)
            figures.insert(int(self.reads_own_words), _characters_changed(trimmed))
            limits = DECODER_LIMITS if self.reads_own_words else (CHARACTER_LIMIT, *FRAME_LIMITS[1:])
            task, reason = "transcript", "it is a text"
        found = {figure.name: figure for figure in figures}
        claims = [Claim(limit, name, found[limit.figure]) for limit in limits]
        least = self.thresholds.min_agreement if asked.min_agreement is None else asked.min_agreement
        if least is not None:
            claims[0] = Claim(Limit("agreement", AGREEMENT, least), name, found.get(AGREEMENT) or _kept(figures[0]))
        if POINTS_LOST in found:
            claims += label_claims("score drop", name, found, self.thresholds.max_drop, "the labels hold no words")
        return Findings(self._checks(claims), (TaskResult(task, (name,), reason, tuple(figures), tuple(examples)),))

    def _entries(self, name: str, pairs: Pairs) -> Findings:
        lost, sizes = np.array([np.sum(own, axis=0) for own in pairs.values()]).T
        figure = estimate(ENTRIES, KEPT, lost, sizes, unseen=1, most=1)
        task = TaskResult("shortlist", (name,), "it is a list", (figure,))
        return Findings(self._checks([Claim(_ENTRIES_LIMIT, name, figure)]), (task,))

    def _numbers(self, name: str, pairs: Pairs, asked: OutputThresholds, labels: Sequence[Label]) -> Findings:
        arrays, task, reason = _arrays(pairs)
        task = settings_for(self.options.tasks, [name]).get(name, task)
        is_plain = task is None and asked == OutputThresholds() and all(label is None for label in labels)
        if is_plain and _are_scores(name, pairs):
            return self._scores(name, arrays)
        thresholds = replace(self.thresholds, outputs={name: asked}, min_agreement=None, baseline=None)
        thresholds = replace(thresholds, max_drop=None) if all(label is None for label in labels) else thresholds
        options = replace(self.options, tasks={name: task} if task else {}, label_output=None)

        def outputs(at: int, side: int) -> dict[str, Array]:
            """Pixels are amounts, and take four times the room as such."""
            array = arrays[at][side]
            is_amount = array.dtype.kind in "iu" and task != "segmentation" and (task or _is_map(array))
            return {name: array.astype(np.float32) if is_amount else array}

        def expected(at: int) -> Expected:
            return Expected(Sample(self.files[at].name, {}, labels[at], stretch=at), outputs(at, 0))

        studied = [expected(at) for at in list(arrays)[:: -(-len(arrays) // _STUDIED_FILES)]]
        objective = Request(thresholds, options, {name: ""}, {}, {}).objective(studied)
        found = objective.assess(objective.observe(expected(at), outputs(at, 1)) for at in arrays)
        tasks = (
            replace(one, reason=reason) if reason and name not in self.options.tasks else one for one in found.tasks
        )
        checks = without_foreign_limits(objective.checks(found), {*thresholds.limits, "kl"})
        return Findings(checks, tuple(tasks), found.outputs)

    def _scores(self, name: str, arrays: Mapping[int, tuple[Array, Array]]) -> Findings:
        """Scores that are all near 1 have no spread to hold an error against."""
        sums = [(np.abs(after - before).sum(), before.sum()) for before, after in arrays.values()]
        figure = estimate(SCORE_SHIFT, SHARE, *np.array(sums).T)
        invalid = [self.files[at].name for at, (_, after) in arrays.items() if not np.isfinite(after).all()]
        valid = finding("validity", name, not invalid, f"NaN or infinity for {invalid[0]}" if invalid else "no NaN")
        task = TaskResult("regression", (name,), "it is a score from 0 to 1", (figure,))
        return Findings((valid, *self._checks([Claim(_SCORE_LIMIT, name, figure)])), (task,))

    def _checks(self, claims: Sequence[Claim]) -> tuple[Check, ...]:
        if not self.is_backed:
            claims = [replace(claim, limit=replace(claim.limit, is_backed=False)) for claim in claims]
        limits = self.thresholds.limits
        return without_foreign_limits((claim.check() for claim in with_limits(claims, limits)), limits)


def _is_evidence(pairs: Pairs, values: Sequence[Sequence[Any]]) -> bool:
    """A field that is rare or blank is no evidence, so it counts only if it changed."""
    filled = [own for own in pairs.values() if any(np.size(one) and not _is_blank(one) for one, _ in own)]
    return len(filled) >= LEAST_SAMPLES or not all(np.array_equal(before, after) for before, after in values)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not words(value))


def _has_entries(name: str, field: Field) -> bool:
    counts = [np.sum(own, axis=0) for own in field.entries.values()]
    is_list = name.endswith(("[]", "*")) and sum(size > 0 for _, size in counts) >= LEAST_SAMPLES
    return is_list or any(lost for lost, _ in counts)


def _text(pairs: Sequence[tuple[Any, Any]], side: int) -> str:
    return "\n".join("" if pair[side] is None else str(pair[side]) for pair in pairs)


def _overlap(label: str, text: str) -> float:
    wanted, got = set(words(label)), set(words(text))
    return len(wanted & got) / max(len(wanted | got), 1)


def _without_boilerplate(texts: Sequence[Texts]) -> list[Texts]:
    """Words with which every answer starts or ends would water the changes down."""
    rows = [one.float_text.split() for one in texts]
    if all(row == rows[0] for row in rows):
        return list(texts)
    head = _shared_start(rows)
    tail = _shared_start([row[len(head) :][::-1] for row in rows])[::-1]

    def trimmed(text: str) -> str:
        row = text.split()
        row = row[len(head) :] if row[: len(head)] == head else row
        return " ".join(row[: -len(tail)] if tail and row[-len(tail) :] == tail else row)

    return [
        Texts(one.sample, trimmed(one.float_text), trimmed(one.quantized_text), one.label and trimmed(str(one.label)))
        for one in texts
    ]


def _characters_changed(texts: Sequence[Texts]) -> TaskFigure:
    """Case and punctuation count, and white space does not."""
    jiwer, counts = import_extra("jiwer", "text"), []
    for one in texts:
        found = jiwer.process_characters(*("".join(text.split()) for text in (one.float_text, one.quantized_text)))
        lost = found.substitutions + found.deletions
        counts.append((lost + found.insertions, lost + found.hits))
    return estimate(CHARACTER_LIMIT.figure, SHARE, *np.array(counts).T, unseen=1)


def _shared_start(rows: Sequence[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


def _choice_figures(pairs: Pairs, texts: Sequence[Texts]) -> list[TaskFigure]:
    counts = [(sum(str(before) != str(after) for before, after in own), len(own)) for own in pairs.values()]
    figures = [estimate(AGREEMENT, KEPT, *np.array(counts).T, unseen=1, most=1)]
    if not (known := [one for one in texts if one.label is not None]):
        return figures
    sides = [[_name(text) for text in (one.label, one.float_text, one.quantized_text)] for one in known]
    labels, before, after = np.array(sides).T
    wrong, newly_wrong = (labels != side for side in (before, after))
    right = TaskFigure(RIGHT, 100 - 100 * newly_wrong.mean(), "%", 100 - 100 * float(wrong.mean()), worse="lower")
    lost = estimate(POINTS_LOST, POINTS, newly_wrong.astype(float) - wrong, 1, unseen=1, most=1)
    chance = float(np.mean(labels[:, None] == before)) if len(set(labels)) > 1 else 0.5
    return [*figures, replace(right, value=float(right.value or 0)), lost, skill(wrong, 1 - chance)]


def _name(text: object) -> str:
    return " ".join(words(str(text))) if re.search(r"[^\W\d]", str(text)) else str(text)


def _changed_examples(texts: Sequence[Texts]) -> list[Example]:
    changed = [one for one in texts if one.float_text != one.quantized_text]
    return [Example(one.sample, one.float_text, one.quantized_text) for one in changed[:_EXAMPLES]]


def _kept(changed: TaskFigure) -> TaskFigure:
    value, low, high = (None if share is None else 100 - share for share in (changed.value, changed.high, changed.low))
    return replace(changed, value=value, low=low, high=high, worse="lower")


def _are_scores(name: str, pairs: Pairs) -> bool:
    values = [_values(before) for own in pairs.values() for before, _ in own]
    is_fraction = all(one.size <= 2 and one.min(initial=0) >= 0 and one.max(initial=0) <= 1 for one in values)
    return bool(_SCORES.search(name)) and is_fraction and any(one.any() for one in values)


def _arrays(pairs: Pairs) -> tuple[dict[int, tuple[Array, Array]], str | None, str]:
    """For each file, an array from each run, as a graph would give it. Then its task and the reason, if known."""
    first = next(iter(pairs.values()))[0][0]
    task, reason = (first.task, "the program wrote it as such") if isinstance(first, Media) else (None, "")
    sides = {at: [_stacked([_values(pair[side]) for pair in own]) for side in (0, 1)] for at, own in pairs.items()}
    wanted = [before for before, _ in sides.values()]
    if all(map(_is_map, wanted)) and (levels := _levels(wanted)) is not None:
        maps = {at: [_classes(one, levels) for one in pair] for at, pair in sides.items()}
        return {at: (before, after) for at, (before, after) in maps.items()}, "segmentation", "it has few levels"
    return {at: (before, after) for at, (before, after) in sides.items()}, task, reason


def _is_map(array: Array) -> bool:
    return array.dtype.kind in "iub" and sum(size >= _LEAST_SIDE for size in array.shape) > 1


def _stacked(arrays: Sequence[Array]) -> Array:
    if len({array.shape for array in arrays}) > 1:
        return np.concatenate([array.ravel() for array in arrays])[:, None]
    return arrays[0] if len(arrays) == 1 and arrays[0].ndim > 1 and len(arrays[0]) == 1 else np.stack(arrays)


def _levels(maps: Sequence[Array]) -> Array | None:
    levels = np.unique(np.concatenate([np.unique(one) for one in maps]))
    return levels if len(levels) <= _MOST_LEVELS else None


def _classes(array: Array, levels: Array) -> Array:
    """A level that the float run never gave is class 0."""
    return np.where(np.isin(array, levels), np.searchsorted(levels, array) + 1, 0).astype(np.uint8)
