"""A quantized model from statistics or from a plan, with no data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from calib.errors import InputError
from calib.families.family import Family
from calib.files import Outputs, total_size
from calib.graph.files import model_files
from calib.job import Job
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.model import LayerPlan

PLAN_WINS = "The plan decides how the model is quantized, so the other quantization options had no effect."


@dataclass(frozen=True)
class Quantized:
    path: Path
    bytes: int
    float_bytes: int
    layers: Mapping[str, LayerPlan]
    notes: tuple[str, ...]


def quantize(family: Family) -> Quantized:
    job, strategy, destination = family.job, family.strategy(), family.destination()
    destination.check()
    if job.plan is not None:
        planned = strategy.follow(job.plan, None)
    elif job.statistics is not None:
        planned = strategy.from_statistics(job.statistics)
    else:
        raise InputError("quantize", "it needs statistics or a plan", "Give --stats FILE or --plan FILE.")
    notes = [PLAN_WINS] if job.plan and job.thresholds != Thresholds() else overruled(job)
    with Outputs() as outputs:
        written = destination.write(planned, outputs)
        size = total_size(file for graph in written.graphs.values() for file in model_files(graph))
        if job.save_plan is not None:
            planned.save(destination.draft_of(job.save_plan))
        notes += [*planned.notes, *destination.close()]
    return Quantized(destination.path, size, total_size(family.files), planned.layers, tuple(notes))


def overruled(job: Job) -> list[str]:
    """A note, if a stored plan leaves some option without effect."""
    asked = job.options
    still_apply = replace(Options(**asked.stated()), cache=asked.cache, file_names=asked.file_names)
    return [PLAN_WINS] * (job.plan is not None and asked != still_apply)
