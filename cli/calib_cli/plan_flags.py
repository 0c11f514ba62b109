"""Flags that say how to quantize."""

import functools
from typing import Any

import click

from calib.options import CHOICES, Options, Rule
from calib_cli.flags import PATH, Command, choice, pop_fields, with_flags
from calib_cli.serving_flags import SERVING_FLAGS


def _ranges(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for word in words:
        name, _, bounds = word.rpartition("=")
        try:
            low, high = map(float, bounds.strip("[]").replace(",", ":").split(":"))
        except ValueError:
            raise click.BadParameter(f"{word!r} is not TENSOR=MIN:MAX, such as input=-1:1.") from None
        ranges[name] = low, high
    return ranges


_FLAGS = (
    click.option(
        "-o",
        "--output",
        type=PATH,
        metavar="PATH",
        help="The model or folder to write. [default: MODEL.int8.onnx, or FOLDER-int8]",
    ),
    choice("optimize", "What to aim for. [default: speed; coverage for other targets and formats]"),
    choice("target", "Where the model will run.", "cpu"),
    choice("method", "How ranges are chosen. [default: by calib]"),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Keep these nodes or this op type in float."),
    choice("activations", "When the activations' parameters are computed.", "auto"),
    choice("scheme", "The activations' format. [default: the target's]"),
    click.option(
        "--weights",
        type=click.Choice(CHOICES["weights"], case_sensitive=False),
        default="int8",
        show_default=True,
        metavar="FORMAT",
        help="int8; int4, in blocks; float16; or int2, int3, int4-expanded and int5 to int7, which load as int8.",
    ),
    choice("float_type", "The format of all that is not integer. [default: float32, or that of the weights]"),
    click.option("--integer-only", is_flag=True, help="For qnn: quantize every node, for chips with no float16."),
    click.option(
        "--standard-ops", is_flag=True, help="Write none of ONNX Runtime's own ops, even where they are faster."
    ),
    click.option("--block-size", type=int, metavar="N", help="int4 weights that share a scale. [default: 32]"),
    click.option("--per-tensor", is_flag=True, help="One scale for a weight, not one for each channel."),
    click.option("--range", "ranges", multiple=True, callback=_ranges, metavar="TENSOR=MIN:MAX", help="Set a range."),
    choice("io", "Whether the model takes and returns floats or integers.", "float"),
    choice("file_names", "For a model folder: keep its file names, or use those of transformers.js.", "same"),
    *SERVING_FLAGS,
    click.option("--portable", is_flag=True, help="Keep weights safe without VNNI, even if the profile has it."),
    click.option("--plan", type=PATH, metavar="FILE", help="Build the model from this plan."),
    click.option("--save-plan", type=PATH, metavar="FILE", help="Write the plan, to review, edit or commit."),
    click.option("--export-encodings", type=PATH, metavar="FILE", help="Also write AIMET encodings and their graph."),
)


def plan_flags(command: Command) -> Command:
    """Add the flags, and hand the command `output`, `plan`, `save_plan` and one `options`."""

    @functools.wraps(command)
    def gathered(*args: Any, **kwargs: Any) -> Any:
        meta = click.get_current_context().meta
        rules = tuple(Rule.from_table(table, meta["calib.config"]) for table in meta.get("calib.rules", ()))
        options = Options(**pop_fields(Options, kwargs), rules=rules)
        return command(*args, options=options, **kwargs)

    return with_flags(_FLAGS, gathered)
