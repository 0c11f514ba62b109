"""The files that a quantization writes."""

from pathlib import Path

from calib.errors import InputError
from calib.graph.files import save_model
from calib.plan.file import rounding_path
from calib.plan.model import Form, Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.build import build

PLAN_WINS = "The plan decides how the model is quantized, so the other quantization options had no effect."


def output_path(model: Path, output: str | Path | None) -> Path:
    return Path(output) if output is not None else model.with_name(f"{model.stem}.int8.onnx")


def written_files(output: Path, plan_file: str | Path | None) -> list[Path]:
    plans = [Path(plan_file), rounding_path(Path(plan_file))] if plan_file is not None else []
    return [output, Path(f"{output}.data"), *plans]


def check_quantizes(path: Path, plan: Plan) -> None:
    """A float model is never passed off as a result."""
    if all(layer.form is Form.FLOAT for layer in plan.layers.values()):
        name, layer = next(iter(plan.layers.items()))
        cause = f"every layer would stay in float (for {name}, {layer.reason or 'the plan says so'})"
        raise InputError(path, cause, "Exclude fewer layers, or use --optimize coverage.")


def write_model(prepared: Prepared, plan: Plan, path: Path) -> None:
    """From the plan alone, so that a saved plan gives the same bytes."""
    model = build(prepared.path, prepared.model, plan).model
    save_model(model, path, external=prepared.has_external_data)
