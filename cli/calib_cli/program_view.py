"""What the terminal shows of a program: its use of the graphs, and its error output."""

from typing import TYPE_CHECKING

from rich.console import Console

from calib.errors import some_of
from calib.report.wording import size
from calib_cli.terminal import plain

if TYPE_CHECKING:
    from calib.families.program.overview import ProgramOverview


def show_program(console: Console, found: "ProgramOverview") -> None:
    console.print(plain(f"The program took {found.seconds:.1f} s for {found.files} files, with its start-up.", "bold"))
    for graph in found.graphs:
        calls = f"{graph.calls:,} call{'s' * (graph.calls != 1)} in {graph.seconds:.2f} s"
        use = f"{calls}, {min(graph.seconds / found.seconds, 1):.0%} of the time" if graph.calls else "never ran"
        console.print()
        console.print(plain(graph.name, "bold") + plain(f": {size(graph.bytes)}, {use}"), soft_wrap=True)
        facts = {"takes": some_of(graph.inputs, 4), "gives": some_of(graph.outputs), "is not recorded:": graph.problem}
        for verb, text in facts.items():
            if text:
                console.print(plain(f"  {verb} {text}"), soft_wrap=True)
    console.print()
    fields = ", ".join(f"{name} ({kind})" for name, kind in found.fields.items())
    console.print(plain("Its answers hold: ", "bold") + plain(fields), soft_wrap=True)


def show_error_output(console: Console, text: str) -> None:
    if text:
        console.print(plain("The end of the program's error output:", "bold"))
        for line in text.expandtabs().split("\n"):
            console.print(plain(f"  {line}"), soft_wrap=True)
