"""`--config`: a settings file supplies the defaults of whichever command is running."""

import functools
import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from calib.config import SettingsFile, find_settings, read_settings
from calib.data.options import PRESETS
from calib.errors import InputError, suggest
from calib.profile.shipped import SHIPPED_PROFILES
from calib_cli.flags import PATH, Command
from calib_cli.terminal import make_console, show_notes


class FlagOnly(click.Option):
    """A flag that a settings file never sets, since its name means something else to another command."""


def config_flag(command: Command) -> Command:
    """Add the flag, and say on the terminal what the file set."""

    @functools.wraps(command)
    def announced(*args: Any, **flags: Any) -> Any:
        show_notes(make_console(stderr=True), _notes(click.get_current_context()))
        return command(*args, **flags)

    return _FLAG(announced)


def reported_config_flag(command: Command) -> Command:
    """Add the flag, and hand the command `notes` on what the file set, for its report."""

    @functools.wraps(command)
    def noted(*args: Any, **flags: Any) -> Any:
        return command(*args, notes=_notes(click.get_current_context()), **flags)

    return _FLAG(noted)


def from_settings(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) is ParameterSource.DEFAULT_MAP


def _notes(ctx: click.Context) -> tuple[str, ...]:
    """Only what took effect: not what a flag replaced, nor what is for another command."""
    settings: SettingsFile | None = ctx.meta.get("calib.settings")
    if settings is None:
        return ()
    own = _options(ctx.command)
    used = {
        flag: value
        for flag, value in settings.flags.items()
        if flag in own and from_settings(ctx, own[flag].name or "")
    }
    if settings.rules and "exclude" in own:
        used["rules"] = settings.rules
    if "ignore-output" in own:
        used |= {f"outputs.{name}": table for name, table in settings.outputs.items()}
    listed = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in used.items())
    return (f"{settings.path} set {listed}.",) if used else ()


def _load(ctx: click.Context, param: click.Parameter, given: Path | None) -> None:
    if ctx.resilient_parsing:
        return
    path = given or find_settings(Path())
    ctx.meta.update({"calib.config": path, "calib.rules": [], "calib.outputs": {}})
    if path is None:
        return
    root = ctx.find_root().command
    names = root.list_commands(ctx) if isinstance(root, click.Group) else []
    siblings = [root.get_command(ctx, name) for name in names if isinstance(root, click.Group)]
    own = _options(ctx.command)
    settings = read_settings(path, {*own, *(flag for command in siblings if command for flag in _options(command))})
    ctx.meta.update({"calib.settings": settings, "calib.rules": settings.rules, "calib.outputs": settings.outputs})
    defaults = {own[flag].name: _default(ctx, own[flag], flag, settings) for flag in settings.flags if flag in own}
    ctx.default_map = {**(ctx.default_map or {}), **{name: value for name, value in defaults.items() if name}}


_FLAG = click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="Settings for these flags. [default: calib.toml, or [tool.calib] in pyproject.toml]",
)


def _options(command: click.Command) -> dict[str, click.Option]:
    options = (param for param in command.params if type(param) is click.Option and param.expose_value)
    return {
        flag.removeprefix("--"): option
        for option in options
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    }


def _default(ctx: click.Context, option: click.Option, flag: str, settings: SettingsFile) -> Any:
    value = settings.flags[flag]
    if option.is_bool_flag:
        if not isinstance(value, bool):
            raise InputError(settings.path, f"{flag} is {value!r}", "Set it to true or false, without quotes.")
        return value != (f"--{flag}" in option.secondary_opts)
    if option.multiple and isinstance(value, dict):
        value = [f"{name}={_word(item, flag, settings)}" for name, item in value.items()]
    if isinstance(value, list) and not option.multiple and isinstance(option.type, click.Path | type(click.STRING)):
        raise InputError(settings.path, f"{flag} is a list", "Give it one value.")
    items = value if option.multiple and isinstance(value, list) else [value]
    words = [_anchored(_word(item, flag, settings), option, flag, settings) for item in items]
    default = words if option.multiple else words[0]
    # A path is checked only if it is used: a flag may replace one that does not exist on this machine.
    if not isinstance(option.type, click.Path):
        try:
            option.type_cast_value(ctx, default)
        except click.BadParameter as error:
            raise InputError(settings.path, f"{flag}: {error.message}", "Correct it there.") from error
    return default


def _word(value: Any, flag: str, settings: SettingsFile) -> str:
    """The value as it would be typed, so that the file and the flags are checked alike."""
    if isinstance(value, dict):
        raise InputError(settings.path, f"{flag} is a table", f"Write {flag} = VALUE.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _anchored(word: str, option: click.Option, flag: str, settings: SettingsFile) -> str:
    if flag == "input" and word.lower().endswith(".npy"):
        name, _, file = word.partition("=")
        return f"{name}={settings.resolve(file)}"
    if (flag == "preprocess" and word in PRESETS) or (flag == "profile" and word in SHIPPED_PROFILES):
        return word
    if flag == "preprocess" and not word.endswith(".json") and not (word and settings.resolve(word).is_dir()):
        raise InputError(settings.path, f"preprocess: {word!r} is not a preset or a file", suggest(word, PRESETS))
    is_path = isinstance(option.type, click.Path) or flag in ("loader", "metric", "preprocess", "profile")
    return str(settings.resolve(word)) if is_path else word
