"""The files that a quantization writes."""

import json
from dataclasses import replace
from pathlib import Path

from calib.errors import InputError
from calib.files import Outputs
from calib.graph.files import save_model
from calib.plan.file import rounding_path
from calib.plan.model import Form, Plan
from calib.prepare.prepared import Prepared
from calib.rewrite.aimet import in_layout_1, in_layout_2, strip_quantizers
from calib.rewrite.build import build
from calib.targets.target import METADATA_KEY

PLAN_WINS = "The plan decides how the model is quantized, so the other quantization options had no effect."


def output_path(model: Path, output: str | Path | None) -> Path:
    return Path(output) if output is not None else model.with_name(f"{model.stem}.int8.onnx")


def written_files(output: Path, plan_file: str | Path | None, encodings: str | Path | None = None) -> list[Path]:
    plans = [Path(plan_file), rounding_path(Path(plan_file))] if plan_file is not None else []
    exported = _encoding_files(Path(encodings)) if encodings is not None else ()
    return [output, Path(f"{output}.data"), *plans, *exported]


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


def write_encodings(prepared: Prepared, plan: Plan, path: Path, outputs: Outputs) -> None:
    """AIMET encodings in both layouts, and the float graph that they name."""
    if any(layer.form.finds_ranges for layer in plan.layers.values()):
        cause = "the plan finds some ranges at run time, and encodings hold only fixed ones"
        raise InputError("--export-encodings", cause, "Add --target qnn, or --activations static.")
    model = build(prepared.path, prepared.model, replace(plan, quantized_io=False, float_type=Plan.float_type)).model
    model.metadata_props.pop(METADATA_KEY, None)
    quantizers = strip_quantizers(model)
    newer, older, graph = _encoding_files(path)
    for file, layout in ((newer, in_layout_2), (older, in_layout_1)):
        outputs.file(file).write_text(json.dumps(layout(quantizers)) + "\n", encoding="utf-8")
    save_model(model, outputs.file(graph), external=prepared.has_external_data)


def _encoding_files(path: Path) -> tuple[Path, Path, Path]:
    return path, path.parent / f"{path.stem}.1.0.0{path.suffix}", path.parent / f"{path.stem}.float.onnx"
