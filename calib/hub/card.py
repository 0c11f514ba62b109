"""The section that a model card gains: what the gate measured, how, and the command. It holds none of the data."""

import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath

from calib.hub_name import HubName
from calib.report.invocation import Invocation
from calib.report.report import Report

_START, _END = "<!-- calib -->", "<!-- /calib -->"
_SECTION = re.compile(rf"\n*{_START}.*?{_END}\n?", re.DOTALL)
_METADATA = re.compile(r"---\r?\n(.*?\n)---[ \t]*(\r?\n|$)", re.DOTALL)
_MOST_ROWS = 20
_SAMPLES = {
    "evaluation": "which were given apart from the calibration data",
    "held-back": "which were held back from the calibration data",
    "calibration": "which were also calibrated on, so the figures may be too good",
}


def with_section(card: str, report: Report, origin: HubName | None = None) -> str:
    """`origin` is the float model's name and commit, if it came from the hub."""
    source = f" from `{origin}`" if origin else ""
    card = _SECTION.sub("", _with_base_model(card, origin.repository) if origin else card).rstrip()
    blocks = [card, _START, "## Quantization", *_blocks(report, source), _END]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _blocks(report: Report, source: str) -> Iterable[str]:
    comparison = report.comparison
    before, after = (f"{model.bytes / 1e6:,.1f} MB" for model in (comparison.float_model, comparison.quantized_model))
    yield (
        f"calib quantized this model{source}, and its ONNX graphs went from {before} to {after}. "
        f"It **{'passed' if report.passed else 'did not pass'}** calib's accuracy gate. "
        "Any other figures on this page are those of the float model."
    )
    # Speeds belong to one machine.
    figures = [figure for task in comparison.tasks for figure in task.figures if "/s" not in figure.unit]
    yield _table(
        ("Figure", "Quantized", "Float"),
        [(one.name, _number(one.value, one.unit), _number(one.float_value, one.unit)) for one in figures],
    )
    checks = sorted(report.checks, key=lambda check: check.passed)
    # A check's own words may name the user's files.
    yield _table(
        ("Check", "Passed", "Measured", "Limit"),
        [(one.name, "yes" if one.passed else "no", _number(one.measured), _number(one.limit)) for one in checks],
    )
    runtime = f"ONNX Runtime {report.environment.get('onnxruntime', '')}".strip()
    yield (
        f"Both models ran in {_text(runtime)} on the same {comparison.samples:,} samples, "
        f"{_SAMPLES[report.measured_on]}. The quantized model's outputs were compared with the float model's."
    )
    if report.invocation is not None:
        command = _command(report.invocation)
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", command)), default=0))
        yield f"{fence}sh\n{command}\n{fence}"


def _with_base_model(card: str, repository: str) -> str:
    """The hub lists a model among another's quantizations by these two keys of its metadata."""
    import yaml

    keys, found = {"base_model": repository, "base_model_relation": "quantized"}, _METADATA.match(card)
    with suppress(yaml.YAMLError, TypeError, ValueError, RecursionError):  # such metadata stays as it is
        metadata = (yaml.safe_load(found[1]) or {} if found else {}) | keys
        rest = card[found.end() :] if found else card
        return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{rest}"
    return card


def _command(invocation: Invocation) -> str:
    """Without the folders of the user's machine, or the address of its cluster."""
    flags = (word for flag in invocation.flags if flag[0] != "--scheduler" for word in _shortened(flag))
    line = shlex.join(["calib", invocation.name, *map(_last_part, invocation.arguments), *flags])
    return "".join(letter if letter.isprintable() else "?" for letter in line).replace(_END, "")


def _shortened(flag: tuple[str, ...]) -> Sequence[str]:
    names_layers = flag[0] in ("--exclude", "--range", "--ignore-output")  # which often start with a slash
    return flag if names_layers else [re.sub(r"[^=]+$", lambda value: _last_part(value[0]), word) for word in flag]


def _last_part(word: str) -> str:
    return PurePath(word).name if PurePath(word).is_absolute() else word


def _number(value: float | None, unit: str = "") -> str:
    return "" if value is None else f"{value:{',.0f' if abs(value) >= 1000 else '.4g'}}{unit}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(_text, row)] for row in rows[:_MOST_ROWS])]
    more = f"\n\nAnd {len(rows) - _MOST_ROWS} more." * (len(rows) > _MOST_ROWS)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more if rows else ""


def _text(text: str) -> str:
    """Names of outputs stay text."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@:]", r"\\\g<0>", "".join(one if one.isprintable() else " " for one in text))
