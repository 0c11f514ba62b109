"""The plans that advice offers, as files beside the output.

A plan's name holds a digest of its text. So a command from an old report never finds another plan under that name, and
a plan that the user has edited is no longer taken for calib's.
"""

import glob
import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from calib.errors import InputError
from calib.files import Outputs, is_plain_file
from calib.job import Job, plan_files
from calib.output.destination import foreign_rounding
from calib.report import forecast
from calib.report.advice import with_saved_plans
from calib.report.report import Report
from calib.strategies.strategy import Miss, Planned, SavePlan

_DIGITS = 8
_BLANK = "0" * _DIGITS


class OfferedPlans:
    def __init__(self, planned: Planned, output: Path, job: Job, outputs: Outputs) -> None:
        self._candidates, self._retry = planned.candidates, planned.retry
        self._output = output if output.name not in ("", "..") else output.resolve()
        self._job, self._outputs, self._saved = job, outputs, list[Path]()

    def named_in(self, report: Report) -> Report:
        """With the candidates that are worth offering, each saved."""
        candidates, record = self._candidates, report.quantization
        if self._retry and record and (miss := _miss(report)):
            with suppress(InputError, OSError):  # the run is worth more than the offer
                record, candidates = self._retry(record, miss)
        report = replace(report, quantization=record)
        return with_saved_plans(report, lambda index: self._save(candidates[index])) if candidates else report

    def _save(self, save_plan: SavePlan) -> str | None:
        """Its path, or None if that cannot be written or is the user's."""
        try:
            blank = self._outputs.file(self._path(_BLANK))
        except InputError:
            return None
        save_plan(blank)
        text = blank.read_bytes()
        path = self._path(tag := _digest(text))
        blank.write_bytes(text.replace(_mark(_BLANK), _mark(tag)))
        is_free = (_is_own(path) or not os.path.lexists(path)) and not foreign_rounding(path)
        for draft, name in zip(plan_files(blank), plan_files(path), strict=True):
            if not is_free:
                draft.unlink(missing_ok=True)
            elif draft.exists():
                draft.rename(draft.with_name(name.name))
        self._saved += [path] * is_free
        return str(path) if is_free else None

    def remove_stale(self) -> None:
        """An earlier run's go when this one lands, unless it follows one of them: the user may try the others next."""
        pattern = f"{glob.escape(self._output.name)}.offer-{'?' * _DIGITS}.json"
        earlier = [path for path in self._output.parent.glob(pattern) if _is_own(path)]
        named = {path.resolve() for path in (*self._job.inputs, *self._job.side_outputs)}
        stale = [path for path in earlier if path not in self._saved]
        if stale and named.isdisjoint(path.resolve() for path in earlier):
            files = {file for path in stale for file in {*plan_files(path)} - {*foreign_rounding(path)}}
            with suppress(InputError):
                self._outputs.file(stale[0])
                self._outputs.supersede(stale[0], filter(Path.exists, sorted(files)))

    def _path(self, tag: str) -> Path:
        return self._output.with_name(f"{self._output.name}{_mark(tag).decode()}")


def _miss(report: Report) -> Miss | None:
    """None if no other plan could change the verdict."""
    is_rough = any(not check.passed for check in forecast.accuracy_checks(report))
    costs = {check.kind: check for check in report.failures if check.kind in forecast.COSTS}
    need, slow = forecast.tightest(report) if is_rough else None, costs.get("speed-up")
    factor = slow.limit / slow.measured if slow and slow.limit and slow.measured else None
    return Miss(need and need[1] + forecast.margin_db(need[0]), factor) if need or costs else None


def _mark(tag: str) -> bytes:
    return f".offer-{tag}.json".encode(errors="replace")


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:_DIGITS]


def _is_own(path: Path) -> bool:
    """The plan names its rounding file, and so itself. The digest is of the text with that name blank."""
    tag = path.stem[-_DIGITS:]
    with suppress(OSError):
        return is_plain_file(path) and _digest(path.read_bytes().replace(_mark(tag), _mark(_BLANK))) == tag
    return False
