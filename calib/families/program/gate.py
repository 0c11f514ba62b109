"""Measuring a program with its float and its quantized graphs."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from calib.compare.layers.forms import recorded_layers
from calib.compare.opened import OpenedModels, summary_of
from calib.compare.results import Comparison, WeightCount
from calib.compare.timing import kernel_uses
from calib.data.dataset import Dataset, Sample
from calib.data.source import counted
from calib.errors import InputError, ProgramError, some_of, suggest
from calib.families.family import Measured
from calib.families.program.answers import Answer, Media
from calib.families.program.calls import answers_of, repeated, start_up_graphs, tells_files_apart
from calib.families.program.fields import ANSWER, Field, Splitter
from calib.families.program.findings import Findings, qualified, settings_for
from calib.families.program.recording import Recorder, Recording
from calib.families.program.replay import Replayed, ranked_together, replay
from calib.families.program.timing import MOST_FILES, Timing, Turn, time_program
from calib.families.program.verdict import CHARACTER_LIMIT, AnswerJudge, varying
from calib.folders.earlier import is_copy
from calib.gate.preflight import check_gate
from calib.graph.files import load_model, model_files
from calib.job import Job
from calib.objective.check import LEAST_SAMPLES, Check, finding, needs_more_samples, uncomputable
from calib.objective.checks import check_metric
from calib.objective.metric import Metric, Prediction
from calib.objective.options import CompareOptions
from calib.objective.resolve import by_name
from calib.objective.results import Example, MetricResult, TaskFigure, TaskResult
from calib.record import QuantizationRecord
from calib.runtime.machine import usable_cores

PROGRAM = "program"
"""The kind of the check that it runs with the quantized graphs, and the name of the task that holds its speed."""
# Of the files that a batching program is given one at a time, since each costs its start-up.
_MOST_ONE_BY_ONE = 32
_NOT_TIMED = "the program failed, or ran no graph when it was given its first files again, as with a cache"
_NOT_TRACED = "The layers' errors were not measured, because a program needs --layers for that."


@dataclass
class _Passes:
    """What the program did on the gate's files."""

    floats: list[Recording] = field(default_factory=list)
    by_file: list[Recording] = field(default_factory=list)
    """The float passes again, with each call known to be for one file."""
    quantized: list[Recording] = field(default_factory=list)
    repeated: list[Recording] = field(default_factory=list)

    @property
    def files(self) -> list[Sample]:
        return [file for recording in self.floats for file in recording.files]

    @property
    def called(self) -> list[str]:
        return list(dict.fromkeys(graph for recording in self.floats for graph in recording.called))


class ProgramGate:
    def __init__(self, recorder: Recorder, job: Job) -> None:
        self._recorder, self._job = recorder, job
        self._thresholds, self._options, self._passes = job.thresholds, job.compare_options, _Passes()
        self.calibrated: list[Recording] = []
        """The pass that the graphs were quantized on, if calib did that."""

    def start(self, files: Dataset) -> None:
        """It runs the float program at once, so that what cannot be gated is refused before any long work."""
        recorder, thresholds, options, self._files = self._recorder, self._thresholds, self._options, files
        usual = {name: one for name, one in thresholds.limits.items() if not name.startswith(CHARACTER_LIMIT.kind)}
        check_gate(files, replace(thresholds, limits=usual), options)
        self._record(list(files))
        self.first = self._passes.floats[0]
        recorder.check_called(self.first)
        answers = answers_of([self.first])
        fields = Splitter(answers).fields(answers, answers)
        self._check_names(fields)
        self._judge_answers(fields, [])
        if options.metric:
            self._metric([self.first])

    def _record(self, files: list[Sample]) -> None:
        recording = self._recorder.record(files, "Running the program in float")
        self._passes.floats.append(recording)
        if recording.called and not tells_files_apart(recording):
            some = [files[step * len(files) // _MOST_ONE_BY_ONE] for step in range(_MOST_ONE_BY_ONE)]
            some = some if len(files) > _MOST_ONE_BY_ONE else files
            if len(recording.runs) < len(files):
                recording = self._recorder.record(some, "Running it on one file at a time", one_by_one=True)
        self._passes.by_file.append(recording)

    def _check_names(self, fields: Mapping[str, Field]) -> None:
        outputs = [qualified(graph, name) for graph, names in self.first.outputs.items() for name in sorted(names)]
        by_name({**self._thresholds.outputs, **self._options.tasks}, [*fields, *outputs])
        if (name := self._options.label_output) is not None and name not in fields:
            raise InputError("--label-output", f"the answers have no field {name!r}", suggest(name, fields))

    def measure(self, quantized: Mapping[str, Path], shown_path: Path, record: QuantizationRecord | None) -> Measured:
        """`quantized` are the graphs to open in the float ones' places."""
        passes, paths, calibrated = self._passes, self._recorder.graphs.paths, self.calibrated
        pairs = {name: (paths[name], path) for name, path in quantized.items()}
        swaps = {name: path for name, path in quantized.items() if not _are_same(*map(model_files, pairs[name]))}
        found, replayed, start_up = Findings(), dict[str, Replayed](), set[str]()
        turn = None
        for draw, more in enumerate(self._files.draws()):
            if draw:
                self._record(list(more))
            problem = self._rerun(swaps)
            if problem:
                found = problem
                break
            self._recorder.reuse(start_up := self._start_up())
            try:
                turn = turn or self._timed(swaps, start_up)
            except ProgramError as error:
                found = failure(PROGRAM, f"while it was timed, {error.cause}", error.error_output)
                break
            ran = {*passes.called, *(graph for recording in calibrated for graph in recording.called)}
            for graph in (graph for graph in paths if graph in ran and graph in quantized):
                if graph in swaps and not (graph in start_up and graph in replayed):
                    calls, is_early = passes.by_file, graph in start_up
                    replayed[graph] = replay(graph, swaps[graph], calls, self._job, at_start_up=is_early, record=record)
            found = self._judge(replayed)
            if not needs_more_samples(found.checks):
                break
        is_whole = len(passes.quantized) == len(passes.floats)
        metric = self._metric(passes.floats, passes.quantized) if self._options.metric and is_whole else None
        checks = [*found.checks, *(check_metric(metric, self._thresholds) if metric else ())]
        if turn is None and self._thresholds.min_speedup is not None:
            checks.append(uncomputable("timing", None, None, _NOT_TIMED))
        comparison = self._comparison(found, replayed, pairs, shown_path, start_up, turn, record)
        warnings = (*comparison.warnings, *self._graph_notes(quantized, swaps, is_own=record is not None))
        return Measured(replace(comparison, metric=metric, warnings=warnings), checks)

    @property
    def recordings(self) -> list[Recording]:
        return [*self.calibrated, *self._passes.floats, *self._passes.quantized]

    def run_again(self, recorder: Recorder) -> tuple[Recording, list[str]]:
        """Run a few files after `measure`. Also gives the fields that differ from the quantized run, chance aside."""
        passes, asked = self._passes, self._thresholds.outputs
        recording = recorder.rerun(passes.repeated[0].files, "Running it on the new folder", {})
        before, again = answers_of(passes.floats[:1], len(recording.files)), answers_of(passes.repeated)
        fields = Splitter(before).fields
        changed = varying(fields(answers_of(passes.quantized, len(before)), answers_of([recording])))
        left_out = {
            *varying(fields(before, again)),
            *(name for name, one in settings_for(asked, changed).items() if one.ignore),
        }
        return recording, [name for name in changed if name not in left_out]

    def _rerun(self, swaps: Mapping[str, Path]) -> Findings | None:
        """Run the latest files with the quantized graphs, and give what went wrong, if anything.

        The float program is repeated only afterwards, so that a field that follows the clock is seen to vary.
        """
        passes, problem = self._passes, None
        files = passes.floats[-1].files
        try:
            recording = self._recorder.rerun(files, "Running it with the quantized graphs", swaps)
        except ProgramError as error:
            problem = failure(PROGRAM, f"only with the quantized graphs, {error.cause}", error.error_output)
        else:
            passes.quantized.append(recording)
            if unopened := sorted(swaps.keys() & passes.floats[-1].opened - recording.opened):
                cause = f"it did not open {some_of(unopened)} again. If it keeps a cache, turn that off"
                problem = failure(PROGRAM, cause, recording.error_output)
            elif passes.floats[-1].called and not recording.called:
                problem = failure(PROGRAM, "it ran no graph the second time. If it keeps a cache, turn that off", "")
        if not passes.repeated:
            passes.repeated.append(repeated(self._recorder, self.first))
        return problem

    def _start_up(self) -> set[str]:
        """The graphs that run only at start-up. Starting on another file tells them from one that the first needs."""
        passes, calibrated = self._passes, [one for one in self.calibrated if one is not self.first]
        runs = [run for one in (*passes.by_file, *calibrated) for run in one.runs]
        late = {call.graph for run in runs for call in run.calls if not call.is_early}
        if len(runs) == 1 and len(self.first.files) > 1 and not late.issuperset(self.first.called):
            calibrated = [self._recorder.repeat(self.first.files[-1:], "Running it on another file")]
        return start_up_graphs([*passes.by_file, *calibrated])

    def _judge(self, replayed: Mapping[str, Replayed]) -> Findings:
        passes = self._passes
        before, after, again = map(answers_of, (passes.floats, passes.quantized, passes.repeated))
        splitter = Splitter(before)
        unsteady = varying(splitter.fields(before[: len(again)], again))
        fields = {name: one for name, one in splitter.fields(before, after).items() if name not in unsteady}
        answers = self._judge_answers(fields, list(replayed.values()))
        whole = sum((one.findings for one in replayed.values()), answers)
        runs = finding(PROGRAM, None, True, "it runs with the quantized graphs")
        checks = (runs, *whole.checks, *self._unmeasured(whole, answers, replayed, bool(unsteady)))
        notes = [f"Two float runs differ in {some_of(unsteady)}, so the gate leaves that out."] * bool(unsteady)
        if len(before) > 1 and not varying(splitter.fields(before[:1] * len(before), before)):
            notes.append("The program gives the same answer for every file, so only the replayed calls say much.")
        if unsteady and not answers.checks:
            notes.append("Only replayed calls were judged, which miss errors that build up. Fix the program's seed.")
        return replace(whole, checks=checks, notes=(*notes, *whole.notes))

    def _judge_answers(self, fields: Mapping[str, Field], replayed: Sequence[Replayed]) -> Findings:
        decodes, is_backed = any(one.is_decoder for one in replayed), all(one.is_smooth for one in replayed)
        return AnswerJudge(self._passes.files, self._thresholds, self._options, decodes, is_backed).judge(fields)

    def _unmeasured(
        self, whole: Findings, answers: Findings, replayed: Mapping[str, Replayed], varies: bool
    ) -> Iterator[Check]:
        """An undecided check for each figure that a pass needs, and that neither the answers nor a replay gave."""
        asked, count = self._thresholds, len(self._passes.files)
        is_left_out = varies or any(one.ignore for one in asked.outputs.values())
        if not answers.checks and not (is_left_out and replayed and all(one.is_smooth for one in replayed.values())):
            why = f"under {LEAST_SAMPLES} files have an answer with anything in it that can be compared"
            yield replace(uncomputable("answers", None, None, why), samples_needed=max(LEAST_SAMPLES, 2 * count))
        known = {word for check in whole.checks for word in (check.kind, check.name)}
        for name in (name for name in asked.limits if name not in known):
            yield uncomputable(name, None, asked.limits[name], "this program has no such check")
        wanted = {"kl": asked.max_kl, "agreement": asked.min_agreement, "sqnr": asked.min_sqnr}
        wanted |= {"cosine": asked.min_cosine, "top-1 drop" if "top-1 drop" in known else "score drop": asked.max_drop}
        for kind in (kind for kind, limit in wanted.items() if limit is not None and kind not in known):
            yield uncomputable(kind, None, wanted[kind], "no answer and no graph's output has such a figure")
        has_boxes = any(task.task in ("detection", "boxes") for task in whole.tasks)
        if self._options.confidence != CompareOptions.confidence and not has_boxes:
            raise InputError("--confidence", "no output was taken for detections", "Leave it out, or see --task.")
        if self._files.labelled and known.isdisjoint(("top-1 drop", "score drop")) and asked.max_drop is None:
            yield uncomputable("score drop", None, None, "the labels fit no field of the answers; see --label-output")

    def _metric(self, floats: Sequence[Recording], quantized: Sequence[Recording] | None = None) -> MetricResult:
        assert self._options.metric is not None
        metric, files = Metric(self._options.metric), self._passes.files

        def score(recordings: Sequence[Recording]) -> float | None:
            before, after = ([read for one in side for read in one.answers] for side in (floats, recordings))
            triples = zip(files, before, after, strict=True)
            return metric.score(
                Prediction.of(file, _outputs(got), partial(_outputs, one)) for file, one, got in triples
            )

        return MetricResult(metric.name, score(floats), score(quantized) if quantized else None)

    def _comparison(
        self,
        found: Findings,
        replayed: Mapping[str, Replayed],
        files: Mapping[str, tuple[Path, Path]],
        shown_path: Path,
        start_up: set[str],
        turn: Turn | None,
        record: QuantizationRecord | None,
    ) -> Comparison:
        passes = self._passes
        before, after = (turn.before, turn.after) if turn else (Timing.of(self.first, start_up),) * 2
        opened = {name: replayed[name].opened if name in replayed else _opened(*two) for name, two in files.items()}
        sides = [one.before for one in opened.values()], [one.after for one in opened.values()]
        ours, theirs = ([*dict.fromkeys(file for one in side for file in one.files)] for side in sides)
        memory = [sum(one.memory for one in side) for side in sides]
        loads = [one.load_seconds for one in replayed.values() if one.load_seconds]
        load_ms = [1000 * sum(one[side] for one in loads) if len(loads) == len(files) else None for side in (0, 1)]
        layers = {one.name: one for one in recorded_layers(record.layers if record else (), {}, ())}
        layers |= {layer.name: layer for one in replayed.values() for layer in one.layers}
        timing = _timing(before, after, start_up) if turn else Findings(notes=(f"The speed is unknown: {_NOT_TIMED}.",))
        return Comparison(
            float_model=summary_of(self._recorder.graphs.given, ours, 1000 * before.per_file, memory[0], load_ms[0]),
            quantized_model=summary_of(shown_path, theirs, 1000 * after.per_file, memory[1], load_ms[1]),
            speedup=before.per_file / after.per_file,
            samples=len(passes.files),
            samples_sha256=hashlib.sha256("".join(str(file.stretch) for file in passes.files).encode()).hexdigest(),
            outputs=found.outputs,
            accuracy=None,
            metric=None,
            ports=(),
            kernels=kernel_uses([run for one in replayed.values() for run in one.kernels]),
            layers=ranked_together(layers.values()),
            layers_note=" ".join(filter(None, (one.layers_note for one in replayed.values()))) or _NOT_TRACED,
            warnings=(*found.notes, *timing.notes),
            tasks=(*found.tasks, *timing.tasks),
            weights=_weights(opened),
            machine_was_busy=bool(turn and turn.was_busy),
            timed_work="file",
            timed_threads=max((count or usable_cores() for count in passes.floats[0].threads), default=1),
        )

    def _timed(self, swaps: Mapping[str, Path], start_up: set[str]) -> Turn | None:
        """None if a pass ran no graph. The gate's own passes are minutes apart, so they only bear out a turn."""
        passes, is_gated = self._passes, self._thresholds.min_speedup is not None
        apart = Turn(Timing.of(self.first, start_up), Timing.of(passes.quantized[0], start_up))
        turn = time_program(
            self._recorder,
            self.first.files[: MOST_FILES if is_gated else apart.before.enough_files],
            swaps,
            start_up,
            just_run=passes.repeated[0],
            may_stop_early=lambda turn: not is_gated and turn.agrees(apart.speedup),
        )
        return turn if turn.before.shares and turn.after.shares else None

    def _graph_notes(self, quantized: Mapping[str, Path], swaps: Mapping[str, Path], *, is_own: bool) -> Iterator[str]:
        if is_own:
            return
        called = self._passes.called
        if same := [name for name in called if name in quantized and name not in swaps]:
            yield f"The same in both folders, so nothing quantized was measured in them: {some_of(same)}."
        if idle := [name for name in self._recorder.graphs.paths if name not in called]:
            yield f"The program never ran {some_of(idle)}, so the verdict says nothing of that."


def _opened(ours: Path, theirs: Path) -> OpenedModels:
    return OpenedModels.of(ours, {ours: load_model(ours)}, theirs, {theirs: load_model(theirs)})


def _weights(opened: Mapping[str, OpenedModels]) -> WeightCount | None:
    counts = {graph: one.weights for graph, one in opened.items() if one.weights}
    held = (replace(one, node=qualified(graph, one.node)) for graph, own in counts.items() for one in own.in_float)
    in_float = tuple(sorted(held, key=lambda one: -one.count))
    return WeightCount(sum(count.total for count in counts.values()), in_float) if counts else None


def _outputs(read: Callable[[], Answer]) -> dict[str, Answer]:
    """An answer's fields, as a metric is given them."""
    fields = answer if isinstance(answer := read(), dict) else {ANSWER: answer}
    return {name: value.values if isinstance(value, Media) else value for name, value in fields.items()}


def _are_same(ours: Sequence[Path], theirs: Sequence[Path]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(one.samefile(other) or is_copy(other, one) for one, other in pairs)


def failure(kind: str, cause: str, error_output: str) -> Findings:
    """The error output may hold the user's data, so it goes where reports that are shared leave it out."""
    examples = (Example("The end of its error output", "", error_output),) * bool(error_output)
    task = TaskResult(PROGRAM, (ANSWER,), "it gave none to compare", (), examples)
    return Findings((finding(kind, None, False, cause),), (task,))


def _timing(before: Timing, after: Timing, start_up: set[str]) -> Findings:
    graphs = sorted(before.shares, key=lambda graph: -before.shares[graph])
    shares = [(graph, 100 * before.shares[graph], 100 * after.shares.get(graph, 0)) for graph in graphs]
    figures = [TaskFigure("With start-up", before.whole / after.whole, "x faster")]
    for graph, was, now in shares:
        figures += [TaskFigure(f"Time in {graph}", now, "%"), TaskFigure(f"Time in float {graph}", was, "%")]
    parts = [f"{graph} {was:.0f}% then {now:.0f}%" for graph, was, now in shares]
    note = f"Share of a file's time, in float and then quantized: {', '.join(parts)}."
    note += f" With start-up, {counted(before.files, 'file')} took {before.whole:.1f} s and then {after.whole:.1f} s."
    note += f" Only at start-up: {some_of(sorted(start_up))}." * bool(start_up)
    return Findings(tasks=(TaskResult(PROGRAM, ("time",), "it was timed as it ran", tuple(figures)),), notes=(note,))
