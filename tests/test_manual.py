"""The manual's links lead somewhere, and its commands are ones that calib takes."""

import re
import shlex
from pathlib import Path

import click
import pytest

from calib_cli.group import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_a_page_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_commands_have_only_flags_that_exist(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for name, rest in re.findall(rf"^[ $]*calib ({'|'.join(cli.commands)}) (.*)", text, re.MULTILINE):
        command = cli.commands[name]
        _, left_over, _ = command.make_parser(click.Context(command)).parse_args(shlex.split(rest, comments=True))
        assert not left_over, rest
