"""The program on calibration files: what it feeds its graphs, and how it fares with plans that the search tries."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from calib.decoding.interface import is_cache
from calib.errors import ProgramError
from calib.families.program.calls import answers_of, repeated, start_up_graphs
from calib.families.program.fields import Splitter
from calib.families.program.recording import Recorder, Recording
from calib.families.program.timing import time_program
from calib.families.program.verdict import AnswerJudge, varying
from calib.job import Job
from calib.objective.check import LEAST_SAMPLES, Check
from calib.strategies.samples import Samples

# As many as the search judges a slow graph on.
_FILES = 16


class CalibrationPass:
    def __init__(self, recorder: Recorder, job: Job, samples: Samples, gated: Recording) -> None:
        """`gated` is the float pass over the gate's files, which serves if those are the calibration files too."""
        self.recording = gated
        if samples.measured_on != "calibration":
            # This pass is not timed, and on other files only the start-up repeats a call.
            reusing = replace(recorder, reused=set(gated.called))
            self.recording = reusing.record(list(samples.calibration), "Recording its calls")
        recorder.check_called(self.recording)
        recorder.reuse(start_up_graphs([gated, self.recording]))
        self._recorder, self._job, self._files = recorder, job, self.recording.files[:_FILES]
        self.start_up = frozenset(recorder.reused)
        """The graphs that take none of a file's time."""
        self._unsteady: list[str] | None = None

    def speedup(self, swaps: Mapping[str, Path]) -> float:
        try:
            return time_program(self._recorder, self._files, swaps, self.start_up).speedup
        except ProgramError:
            return 0.0  # the gate will say so

    def missed(self, swaps: Mapping[str, Path]) -> list[Check]:
        """The checks whose limits the answers miss. Labels are for the gate alone."""
        recording, files, job = self.recording, self._files, self._job
        before = answers_of([recording], len(files))
        try:
            after = answers_of([self._recorder.rerun(files, "Trying the program on calibration files", swaps)])
        except ProgramError:
            return []  # the gate will say so
        decodes = any(is_cache(name) for graph in recording.called for name in recording.first_feed(graph))
        asked, options = replace(job.thresholds, max_drop=None), replace(job.compare_options, label_output=None)
        judge = AnswerJudge([replace(file, label=None) for file in files], asked, options, decodes, is_backed=True)
        splitter = Splitter(before)
        fields = splitter.fields(before, after)

        def missed() -> list[Check]:
            steady = {name: one for name, one in fields.items() if name not in (self._unsteady or ())}
            return [check for check in judge.judge(steady).checks if _needs_less_error(check, len(files))]

        if self._unsteady is None and missed():
            again = answers_of([repeated(self._recorder, recording)], len(files))
            self._unsteady = varying(splitter.fields(before[: len(again)], again))
        return missed()


def _needs_less_error(check: Check, files: int) -> bool:
    """A count that is within its limit, and undecided, lacks only files. So does any figure of a very few."""
    is_count = check.kind in ("agreement", "entries kept", "characters changed", "words changed", "broken texts")
    lacks_files = not check.misses and (is_count or files < 2 * LEAST_SAMPLES)
    return not (check.passed or check.is_uncomputable or lacks_files)
