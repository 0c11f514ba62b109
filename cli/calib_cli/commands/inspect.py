"""`calib inspect`."""

import zipfile
from dataclasses import replace
from pathlib import Path

import click
from click.core import ParameterSource

import calib
from calib.data.options import DataOptions
from calib.runtime.machine import Machine
from calib_cli import statistics_view
from calib_cli.config_flag import FlagOnly, config_flag, from_settings
from calib_cli.data_flags import data_flags
from calib_cli.flags import PATH, batch_size_flag, choice, data_flag
from calib_cli.machine_flags import machine_flags
from calib_cli.model_view import show_model
from calib_cli.program_flags import program_flags
from calib_cli.program_view import show_program
from calib_cli.terminal import make_console, plain, progress_display, show_notes


def _has_unasked_loader(ctx: click.Context) -> bool:
    """Looking at a model inside a stranger's checkout must not run their code."""
    asked = any(ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in ("config", "data"))
    return from_settings(ctx, "loader") and not asked


@click.command()
@click.argument("file", type=PATH)
@data_flag
@click.option("--tensor", metavar="NAME", help="Draw this tensor's histogram and per-batch ranges.")
@click.option("--bins", type=click.IntRange(1, 1 << 16), metavar="N", help="The number of bins.")
@click.option("--offset", type=float, metavar="X", help="With a model, count exactly from here.")
@click.option(
    "--range", "width", cls=FlagOnly, type=float, metavar="R", help="With a model, count exactly over this width."
)
@click.option("--csv", "table", type=PATH, metavar="FILE", help="Write each batch's min, max, scale and zero point.")
@choice("scheme", "The format that those scales and zero points are for.", "qasymmu8")
@choice("target", "Check a quantized model against this target's rules. Exits 1 if it breaks one.", cls=FlagOnly)
@program_flags
@batch_size_flag
@data_flags
@machine_flags
@config_flag
def inspect(
    file: Path,
    data: Path | None,
    tensor: str | None,
    bins: int | None,
    offset: float | None,
    width: float | None,
    table: Path | None,
    scheme: str,
    target: str | None,
    batch_size: int,
    data_options: DataOptions,
    machine: Machine,
    program: tuple[str, ...] | None,
    timeout: float | None,
) -> None:
    """Show what a model needs and holds, or what a statistics file saw."""
    from calib.jobs.inspect_any import graph_file

    console, is_model, ctx = make_console(), not zipfile.is_zipfile(file), click.get_current_context()
    if program:
        if tensor or table or target or (bins, offset, width) != (None, None, None):
            raise click.UsageError("With a program, inspect shows only how it uses its graphs.")
        with progress_display() as progress:
            found = calib.inspect_program(
                file, data, program, timeout=timeout, data_options=data_options, progress=progress
            )
        return show_program(console, found)
    if target:
        verdict = calib.check_target(graph_file(file), target)
        for breach in verdict.breaches:
            console.print(plain(f"{breach.node}: {breach.rule}"), soft_wrap=True)
        show_notes(console, verdict.notes)
        console.print(
            plain(f"{file.name} {'breaks' if verdict.breaches else 'follows'} the rules of {target}.", "bold")
        )
        ctx.exit(1 if verdict.breaches else 0)
    is_exact = offset is not None or width is not None
    if is_model and not (tensor or table or is_exact):
        if _has_unasked_loader(ctx):
            data, data_options = None, replace(data_options, loader=None)
            show_notes(
                console, [f"The loader was not run. To see its samples, add --config {ctx.meta['calib.config']}."]
            )
        return show_model(console, file, data, data_options)

    from calib.jobs import inspect as job

    file = graph_file(file)
    if not (tensor or table or is_exact):
        return statistics_view.show_statistics(console, job.file_summary(file))
    if is_exact:
        if not is_model or tensor is None or bins is None or offset is None or width is None:
            raise click.UsageError("Exact counts need a model, --data, --tensor, --bins, --offset and --range.")
        statistics_view.show_fixed_counts(
            console, job.count_tensor(file, data, tensor, bins, offset, width, data_options, machine)
        )
        if not table:
            return None
    statistics = job.statistics_of(file, is_model, data, data_options, machine, batch_size, table)
    if table:
        job.write_batch_table(statistics, table, scheme, tensor)
        console.print(plain(f"Wrote {table}."), soft_wrap=True)
    if tensor and not is_exact:
        statistics_view.show_tensor(console, job.view_tensor(statistics, tensor, scheme, bins))
    return None
