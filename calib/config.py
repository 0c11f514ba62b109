"""Finding and reading the settings file."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.errors import InputError, suggest, unreadable


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    flags: dict[str, Any]
    """Values by long flag name, spelled with dashes."""
    rules: list[dict[str, Any]]
    outputs: dict[str, dict[str, Any]]

    def resolve(self, path: str) -> Path:
        """A path in the file is relative to the file."""
        return self.path.parent / Path(path).expanduser()


def find_settings(folder: Path) -> Path | None:
    """The folder's calib.toml, or else its pyproject.toml if that has a [tool.calib] table."""
    own, shared = folder / "calib.toml", folder / "pyproject.toml"
    if own.is_file():
        return own
    return shared if shared.is_file() and _tool_table(_read_toml(shared)) is not None else None


def read_settings(path: Path, flags: Collection[str]) -> SettingsFile:
    """`flags` are the long flag names that may be keys."""
    document = _read_toml(path)
    table = _tool_table(document)
    if table is None and path.name == "pyproject.toml":
        raise InputError(path, "has no [tool.calib] table", "Add one, or give another file.")
    table = dict(document if table is None else table)
    rules, outputs = table.pop("rules", []), table.pop("outputs", {})
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise InputError(path, "rules is not a list of tables", "Start each rule with [[rules]].")
    if not isinstance(outputs, dict) or not all(isinstance(output, dict) for output in outputs.values()):
        raise InputError(path, "outputs is not a table for each output", "Start each one with [outputs.NAME].")
    values = {}
    for key, value in table.items():
        flag = key.replace("_", "-")
        if flag not in flags:
            raise InputError(path, f"unknown setting {key!r}", suggest(flag, [*sorted(flags), "rules", "outputs"]))
        if flag in values:
            raise InputError(path, f"{flag} is set twice", "Remove one.")
        values[flag] = value
    return SettingsFile(path, values, rules, outputs)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unreadable(path, error, "Give the path of a .toml file.") from error
    except UnicodeDecodeError as error:
        raise InputError(path, "is not UTF-8 text", "Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not valid TOML: {error}", "Correct that line; text needs quotes.") from error


def _tool_table(document: dict[str, Any]) -> dict[str, Any] | None:
    tool = document.get("tool")
    table = tool.get("calib") if isinstance(tool, dict) else None
    return table if isinstance(table, dict) else None
