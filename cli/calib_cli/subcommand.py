"""What all of calib's commands do alike: group their help, and tell their reports how they were typed."""

from typing import Any

import click

from calib.report.invocation import Invocation, invoked_as
from calib_cli.help_page import write_help


class Subcommand(click.Command):
    @classmethod
    def of(cls, command: click.Command) -> "Subcommand":
        return cls(command.name, callback=command.callback, params=command.params, help=command.help)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_help(self, ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["calib.words"] = tuple(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with invoked_as(self._invocation(ctx)):
            return super().invoke(ctx)

    def _invocation(self, ctx: click.Context) -> Invocation:
        """Each flag in its plainest spelling, with its value as typed."""
        values, _, order = self.make_parser(ctx).parse_args(list(ctx.meta["calib.words"]))
        arguments: list[str] = []
        flags: list[tuple[str, ...]] = []
        for param in dict.fromkeys(order):
            value = values[param.name or ""]
            words = [str(word) for word in value] if isinstance(value, list | tuple) else [str(value)]
            if param.name == "program":
                continue
            if not isinstance(param, click.Option):
                arguments += words
            elif param.count:
                flags += [(param.opts[0],)] * value
            elif param.is_flag:
                flags.append((param.opts[0] if value or not param.secondary_opts else param.secondary_opts[0],))
            else:
                flags += [(param.opts[0], word) for word in words]
        return Invocation(self.name or "", tuple(arguments), tuple(flags), ctx.params.get("program") or ())
