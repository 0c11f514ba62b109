"""The tasks that an output can have. Those of text that is written token by token are named by their family."""

from pkgutil import resolve_name

from calib.objective.options import TASK_CLASSES
from calib.objective.tasks.durations import Durations
from calib.objective.tasks.task import Task

# Durations are an output that calib adds, so no user can name their task.
TASKS: dict[str, type[Task]] = {
    Durations.name: Durations,
    **{name: resolve_name(f"{__name__}.{place}") for name, place in TASK_CLASSES.items()},
}
