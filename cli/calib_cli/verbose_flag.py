"""`--verbose`: the library's log, on the terminal."""

import logging

import click

from calib_cli.flags import Command
from calib_cli.terminal import make_console, plain


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        make_console(stderr=True).print(plain(record.getMessage(), "dim"), soft_wrap=True)


def _show_log(ctx: click.Context, param: click.Parameter, count: int) -> None:
    if count:
        logger, handler = logging.getLogger("calib"), _ConsoleHandler()
        logger.setLevel(logging.INFO if count == 1 else logging.DEBUG)
        logger.addHandler(handler)
        ctx.call_on_close(lambda: logger.removeHandler(handler))


def verbose_flag(command: Command) -> Command:
    text = "Show each task and each candidate plan. Twice, show each layer's sensitivity too."
    return click.option("-v", "--verbose", count=True, expose_value=False, callback=_show_log, help=text)(command)
