"""`calib quantize`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

import calib
from calib_cli.config_flag import config_flag
from calib_cli.flags import PATH
from calib_cli.gate_flags import ByteCount
from calib_cli.plan_flags import plan_flags
from calib_cli.terminal import make_console, plain, show_notes


@click.command()
@click.argument("model", type=PATH)
@click.option("--stats", type=PATH, metavar="FILE", help="Statistics from `calib collect` or `calib merge`.")
@click.option("--max-size", type=ByteCount(), metavar="SIZE", help="For a language model: mix bit widths to fit this.")
@click.option("--max-memory", type=ByteCount(), metavar="SIZE", help="The same, for its weights once it is loaded.")
@plan_flags
@config_flag
def quantize(model: Path, stats: Path | None, **arguments: Any) -> None:
    """Write a quantized model from statistics or a plan, with no data."""
    result = calib.quantize(model, stats, **arguments)
    forms = Counter(layer.form for layer in result.layers.values())
    console = make_console()
    sizes = f"{result.bytes:,} bytes, from {result.float_bytes:,}"
    console.print(plain(f"Wrote {result.path}: {sizes}."), soft_wrap=True)
    console.print(plain("Layers: " + ", ".join(f"{count} {form}" for form, count in forms.most_common()) + "."))
    show_notes(console, [*result.notes, "Nothing was measured. Gate the model with `calib compare`."])
