"""What `calib inspect` shows of a program."""

from dataclasses import dataclass, replace

from calib.families.program.calls import answers_of
from calib.families.program.family import ProgramFamily
from calib.families.program.fields import Field, Splitter
from calib.families.program.timing import Timing
from calib.files import total_size
from calib.graph.files import model_files

# Enough to show how often each graph runs, and quick.
_INSPECTED_FILES = 4


@dataclass(frozen=True)
class GraphUse:
    name: str
    bytes: int
    calls: int
    seconds: float
    inputs: tuple[str, ...]
    """Each with its type and shape in the first recorded call."""
    outputs: tuple[str, ...]
    """Those that the program asked for."""
    problem: str | None
    """Why its calls cannot be recorded."""


@dataclass(frozen=True)
class ProgramOverview:
    files: int
    """Those that it ran on."""
    seconds: float
    graphs: tuple[GraphUse, ...]
    fields: dict[str, str]
    """The kind of each field of its answers."""


def program_overview(family: ProgramFamily) -> ProgramOverview:
    job, recorder = family.job, family.recorder
    limit = _INSPECTED_FILES if job.data_options.limit is None else job.data_options.limit
    files, uses = list(family.open(job.data, replace(job.data_options, limit=limit), labels=True)), []
    recording = recorder.record(files, "Running the program in float")
    recorder.check_called(recording)
    answers = answers_of([recording])
    for name, path in family.graphs.paths.items():
        calls, feed = recording.calls(name), recording.first_feed(name)
        size = total_size(model_files(path) if calls else [path])
        inputs = tuple(f"{key} {array.dtype} {list(array.shape)}" for key, array in feed.items())
        outputs, seconds = tuple(sorted(recording.outputs.get(name, ()))), sum(call.seconds for call in calls)
        uses.append(GraphUse(name, size, len(calls), seconds, inputs, outputs, recording.unrecorded.get(name)))
    fields = {name: _kind(field) for name, field in Splitter(answers).fields(answers, answers).items()}
    return ProgramOverview(len(files), Timing.of(recording, ()).whole, tuple(uses), fields)


def _kind(field: Field) -> str:
    if field.numbers:
        return str(getattr(next(iter(field.numbers.values()))[0][0], "task", "numbers"))
    return "text" if field.words else "list"
