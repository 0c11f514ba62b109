import re
import shlex

import click
import pytest
from click.testing import CliRunner

from calib_cli.group import cli
from calib_cli.subcommand import Subcommand


def help_of(command, *words):
    return CliRunner().invoke(command, [*words, "--help"]).output


@pytest.mark.parametrize("name", sorted(cli.commands))
def test_every_flag_is_listed_once_and_the_examples_parse(name):
    command, text = cli.commands[name], help_of(cli, name)

    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    flags = [param.opts[-1] for param in command.params if isinstance(param, click.Option)]
    assert sorted(listed) == sorted([*flags, "--help"])
    assert not re.search(r"^  [A-Z]+$", text, re.MULTILINE)  # an argument is no flag
    examples = re.findall(rf"^  calib {name} (.*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example), parent=click.Context(cli))


def test_what_most_people_need_is_first_and_an_unknown_flag_last():
    run = cli.commands["run"]
    text = help_of(Subcommand("run", params=[click.Option(["--brand-new"]), *run.params]))

    places = [
        text.index(part) for part in ("Start here:", "\n  --data", "\n  --max-drop", "Other flags:", "--brand-new")
    ]
    assert places == sorted(places)
