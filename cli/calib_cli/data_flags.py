"""The flags that say how files become samples, for every command that reads data."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import click

from calib.data.options import PRESETS, RESIZE_MODES, DataOptions
from calib.options import DEFAULT_LIMIT
from calib_cli.flags import Command, pop_fields, with_flags


def _assignment(value: str) -> tuple[str, str]:
    left, equals, right = value.partition("=")
    if not (left and equals and right):
        raise click.BadParameter(f"{value!r} is not of the form A=B.")
    return left, right


def _numbers(value: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(word) for word in value.strip("[]()").replace(",", " ").split())
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise click.BadParameter(f"{value!r} is not one number, or three as in 0.485,0.456,0.406.")
    return numbers


def _size(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:\s*[xX,]\s*([1-9]\d*))?", value.strip("[]() "))
    if match is None:
        raise click.BadParameter(f"{value!r} is not a size such as 224 or 48x320.")
    return int(match[1]), int(match[2] or match[1])


_EXISTING = click.Path(exists=True, path_type=Path)
_COUNT = click.IntRange(min=1)

_FLAGS = [
    click.option(
        "--limit",
        type=click.IntRange(min=0),
        metavar="N",
        help=f"Use N samples, picked at random; 0 uses all. [default: up to {DEFAULT_LIMIT} for run, else all]",
    ),
    click.option("--skip-bad", is_flag=True, help="List damaged samples and go on without them."),
    click.option("--loader", metavar="FILE.py:FUNCTION", help="A function of yours that yields feeds."),
    click.option(
        "--input",
        "inputs",
        type=_assignment,
        multiple=True,
        metavar="NAME=VALUE",
        help="Fix an input to a number, a JSON list or a .npy file.",
    ),
    click.option(
        "--state",
        type=_assignment,
        multiple=True,
        metavar="OUTPUT=INPUT",
        help="Feed an output back as an input at the next step.",
    ),
    click.option(
        "--labels",
        type=_EXISTING,
        metavar="FILE",
        help="File names with their classes or transcripts, the class names, or COCO's JSON.",
    ),
    click.option("--label-column", metavar="NAME", help="The table column with the label. [default: label]"),
    click.option("--column", "columns", multiple=True, metavar="NAME", help="A table column to use as a feature."),
    click.option(
        "--preprocess",
        metavar="NAME|FILE",
        help=f"A Hugging Face preprocessor_config.json, for images or audio, or an image preset: {', '.join(PRESETS)}.",
    ),
    click.option("--size", type=_size, metavar="N|HxW", help="Image size, where the model leaves it open."),
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtracted from pixels scaled to 0..1."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Divides the pixels after --mean."),
    click.option("--bgr", is_flag=True, help="Feed the channels as blue, green, red."),
    click.option("--resize", type=click.Choice(RESIZE_MODES), help="How an image reaches the model's size."),
    click.option("--tokenizer", type=_EXISTING, metavar="FILE", help="Text: the model's tokenizer.json."),
    click.option(
        "--text-column",
        "text_columns",
        multiple=True,
        metavar="NAME",
        help="The table column with the text; twice for pairs.",
    ),
    click.option(
        "--max-length",
        type=_COUNT,
        metavar="N",
        help="Cut texts to N tokens. [default: the limit in the model's configs, or 512]",
    ),
    click.option("--source-language", metavar="CODE", help="The language that Whisper hears, or a translator reads."),
    click.option("--target-language", metavar="CODE", help="The language that NLLB or mBART writes, as in deu_Latn."),
    click.option("--sample-rate", type=_COUNT, metavar="HZ", help="Audio: the rate that the model expects."),
    click.option("--window", type=_COUNT, metavar="N", help="Cut recordings into pieces of N audio samples."),
    click.option("--hop", type=_COUNT, metavar="N", help="Start a piece every N audio samples. [default: --window]"),
]


def data_flags(command: Command) -> Command:
    """Add the flags to a command, which receives them as one keyword argument, `data_options`."""

    @functools.wraps(command)
    def gathered(*args: Any, **flags: Any) -> Any:
        options = DataOptions(**pop_fields(DataOptions, flags))
        return command(*args, data_options=options, **flags)

    return with_flags(_FLAGS, gathered)
