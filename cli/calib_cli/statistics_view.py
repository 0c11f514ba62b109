"""Statistics in the terminal."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from calib_cli.terminal import plain, show_notes

if TYPE_CHECKING:
    from calib.collect.summary import Summary
    from calib.jobs.inspect import FixedCounts, TensorView

_BAR_WIDTH = 36


def show_written(console: Console, path: Path, summary: "Summary") -> None:
    console.print(plain(f"Wrote {path}: {_counts(summary)}."), soft_wrap=True)
    show_notes(console, summary.warnings)


def show_statistics(console: Console, summary: "Summary") -> None:
    console.print(plain(f"Statistics of {summary.model}: {_counts(summary)}."))
    table = _table("Tensor", "Min", "Max")
    for name, span in summary.ranges.items():
        table.add_row(plain(name), *([f"{edge:.6g}" for edge in span] if span else ["never reached", ""]))
    console.print(table)
    show_notes(console, summary.warnings)


def show_tensor(console: Console, view: "TensorView") -> None:
    console.print(plain(view.name, "bold"))
    if view.range is None:
        console.print("The samples never gave it a finite value.")
        return
    low, high = view.range
    console.print(
        f"{sum(view.counts):,} values from {low:.6g} to {high:.6g}, and {view.non_finite:,} that are not finite."
    )
    _show_bins(console, low, high - low, view.counts)
    table = _table("Batch", "Min", "Max", "Scale", "Zero", "")
    for row in view.batches:
        figures = f"{row.min:.4g}", f"{row.max:.4g}", f"{row.scale:.4g}", str(row.zero_point)
        table.add_row(
            plain(row.batch),
            *figures,
            _bar(console, (high - low) or 1, row.min - low, row.max - low, _BAR_WIDTH * 2 // 3),
        )
    console.print(table)
    if view.batches_left_out:
        console.print(f"{view.batches_left_out:,} more batches are not shown. --csv FILE writes them all.")


def show_fixed_counts(console: Console, found: "FixedCounts") -> None:
    console.print(plain(found.name, "bold"))
    console.print(
        f"{sum(found.counts):,} of {found.values:,} values are in [{found.offset:g}, {found.offset + found.range:g})."
    )
    _show_bins(console, found.offset, found.range, found.counts)


def _show_bins(console: Console, low: float, width: float, counts: tuple[int, ...]) -> None:
    table, most = _table("Bin", "From", "Count", ""), max(*counts, 1)
    for index, count in enumerate(counts):
        table.add_row(
            str(index),
            f"{low + width * index / len(counts):.5g}",
            str(count),
            _bar(console, most, 0, count, _BAR_WIDTH),
        )
    console.print(table)


def _bar(console: Console, size: float, begin: float, end: float, width: int) -> Bar | str:
    if not console.options.ascii_only:
        return Bar(size, begin, end, width=width)
    first, last = (round(width * edge / size) for edge in (begin, end))
    return (" " * first + "#" * (last - first)).ljust(width, ".")


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first, overflow="fold")
    for title in others:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _counts(summary: "Summary") -> str:
    return f"{len(summary.ranges):,} tensors, {summary.samples:,} samples in {summary.batches:,} batches"
