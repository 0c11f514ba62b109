"""Signs that the data is not what its owner meant."""

import itertools
from collections.abc import Sequence

from calib.data.dataset import Dataset, Feed
from calib.data.source import counted

FEW_SAMPLES = 16
MAX_CHECKED_SAMPLES = 1024
MAX_CHECKED_BYTES = 80 * 2**20
"""For each set. Past either limit, an evenly spaced part of the set is checked."""
_SEARCHED_NAMES = 200_000


def likely_mistakes(calibration: Dataset, evaluation: Dataset | None = None) -> list[str]:
    """Warnings about too few, identical or constant samples, and about evaluation samples that calibration saw."""
    seen, constant, checked = _survey(calibration, ())
    found = []
    if len(calibration) < FEW_SAMPLES:
        count = counted(len(calibration), "calibration sample")
        found.append(f"Only {count}: the ranges may be too narrow for real data. Use 100 or more.")
    copies = [names for names in seen.values() if len(names) > 1]
    if copies:
        found.append(
            f"{sum(map(len, copies)) - len(copies)} of {_some(checked, calibration, 'calibration')} repeat another, "
            f"such as {copies[0][1]}, which is identical to {copies[0][0]}."
        )
    if constant:
        found.append(
            f"{len(constant)} of {_some(checked, calibration, 'calibration')} are constant, such as {constant[0]}: "
            "each input holds a single value throughout."
        )
    if evaluation is not None:
        evaluated, _, checked = _survey(evaluation, [names[0] for names in seen.values()])
        shared = [digest for digest in evaluated if digest in seen]
        if shared:
            found.append(
                f"{sum(len(evaluated[digest]) for digest in shared)} of {_some(checked, evaluation, 'evaluation')} "
                f"are also in the calibration set, such as {evaluated[shared[0]][0]}, which is {seen[shared[0]][0]} "
                "there. The measured accuracy may be too good."
            )
    return found


def _survey(dataset: Dataset, suspects: Sequence[str]) -> tuple[dict[bytes, list[str]], list[str], int]:
    """The names that share each content, the names of constant samples, and how many samples were read."""
    first = next(iter(dataset), None)
    if first is None or not first.feed:
        return {}, [], 0
    size = max(1, first.nbytes)
    count = min(len(dataset), MAX_CHECKED_SAMPLES, max(2, MAX_CHECKED_BYTES // size))
    # A copied file usually keeps its name, so namesakes are read first.
    namesakes, searched = set(suspects), itertools.islice(dataset.names, _SEARCHED_NAMES if suspects else 0)
    chosen = [index for index, name in enumerate(searched) if name in namesakes][: count // 2]
    spaced = count if count == len(dataset) else count - len(chosen)
    chosen += (index * len(dataset) // spaced for index in range(spaced))
    names: dict[bytes, list[str]] = {}
    constant = []
    for sample in dataset.subset(sorted(set(chosen))):
        names.setdefault(sample.sha256(), []).append(sample.name)
        if _is_constant(sample.feed):
            constant.append(sample.name)
    return names, constant, sum(map(len, names.values()))


def _is_constant(feed: Feed) -> bool:
    arrays = [array for array in feed.values() if array.size > 1]
    # A blank image has one value for each channel once it is normalized.
    planes = [
        plane for array in arrays for plane in (array[0] if array.ndim == 4 and array[0, 0].size > 1 else [array])
    ]
    return bool(planes) and all(plane.flat[0] == plane.flat[-1] and (plane == plane.flat[0]).all() for plane in planes)


def _some(checked: int, dataset: Dataset, role: str) -> str:
    return f"{checked:,} {role} samples{'' if checked == len(dataset) else ' checked'}"
