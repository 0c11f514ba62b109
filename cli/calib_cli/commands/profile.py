"""`calib profile`."""

from pathlib import Path

import click

import calib
from calib_cli.config_flag import FlagOnly
from calib_cli.flags import PATH
from calib_cli.terminal import make_console, plain, progress_display, show_notes


@click.command()
@click.option("-o", "--output", cls=FlagOnly, type=PATH, metavar="FILE", help="[default: profile.json]")
@click.option(
    "--serve-threads",
    "threads",
    cls=FlagOnly,
    type=click.IntRange(min=1),
    multiple=True,
    metavar="N",
    help="Time these numbers of threads, and 1. [default: 2, 4, 8 and so on, and all cores]",
)
def profile(output: Path | None, threads: tuple[int, ...]) -> None:
    """Measure this CPU's speeds, to plan with."""
    with progress_display() as progress:
        found = calib.profile_machine(output, threads=threads, progress=progress)
    console, output = make_console(), output or Path(found.name)
    console.print(plain(f"Wrote {output}: {found.description}."), soft_wrap=True)
    for count in found.threads:
        float_rate, integer_rate = found.peak_rates(count)
        rates = f"{float_rate:,.0f} billion products a second in float, {integer_rate:,.0f} in integers"
        console.print(plain(f"On {count} thread{'s' * (count > 1)}: {rates}."), soft_wrap=True)
    show_notes(console, [f"Plan for this CPU with --profile {output}."])
