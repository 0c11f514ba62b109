"""A quantized model from statistics or from a plan, with no data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from calib.collect.file import load_statistics
from calib.collect.summary import summarize
from calib.collect.validation import check_fits
from calib.errors import InputError
from calib.files import Outputs, total_size
from calib.graph.topology import Topology
from calib.jobs.float_model import FloatModel, given_paths
from calib.jobs.output import PLAN_WINS, ModelOutput, check_quantizes
from calib.options import Options
from calib.plan.file import load_plan
from calib.plan.file import save_plan as write_plan
from calib.plan.model import LayerPlan
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings, check_for_target
from calib.plan.validation import check_plan


@dataclass(frozen=True)
class Quantized:
    path: Path
    bytes: int
    float_bytes: int
    layers: Mapping[str, LayerPlan]
    notes: tuple[str, ...]


def quantize(
    model: Path,
    statistics: str | Path | None = None,
    output: str | Path | None = None,
    *,
    options: Options,
    plan: str | Path | None = None,
    save_plan: str | Path | None = None,
    export_encodings: str | Path | None = None,
) -> Quantized:
    """For a model that is one file."""
    check_for_target(options)
    source = FloatModel(model)
    target = ModelOutput(source, output, save_plan, export_encodings)
    target.check([*source.files, *given_paths(statistics, plan, options.profile)])
    if plan is not None:
        chosen, notes = load_plan(Path(plan)), [] if options == Options() else [PLAN_WINS]
        prepared = source.prepared_as(chosen.origin, Path(plan))
        check_plan(Path(plan), chosen, Topology(prepared.model))
    elif statistics is not None:
        collected = load_statistics(Path(statistics))
        prepared = source.prepared_as(collected.origin, Path(statistics))
        topology = Topology(prepared.model)
        check_fits(Path(statistics), collected, topology)
        planner = Planner(Settings(topology, options), ObservedTensors(topology, collected))
        chosen, notes = planner.from_statistics(), [*summarize(collected).warnings, *planner.notes]
        notes += planner.settings.server.named
    else:
        raise InputError("quantize", "it needs statistics or a plan", "Give --stats FILE or --plan FILE.")
    check_quantizes(source.path, chosen)
    float_bytes = total_size(source.files)
    del source
    with Outputs() as outputs:
        draft = target.write(prepared, chosen, outputs)
        written = total_size(draft.parent.iterdir())
        if save_plan is not None:
            write_plan(chosen, outputs.file(Path(save_plan)))
        target.check_owners()
    return Quantized(target.path, written, float_bytes, chosen.layers, (*notes, *chosen.rules.warnings))
