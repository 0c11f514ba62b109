from pathlib import Path

import click
import pytest

from calib.data.options import DataOptions
from calib.errors import InputError
from calib_cli.config_flag import config_flag
from calib_cli.data_flags import data_flags


@click.group()
def root():
    pass


@root.command()
@click.option("--data", "folder", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--exclude", multiple=True)
@click.option("--search/--no-search", default=True)
@data_flags
@config_flag
def first(**flags):
    return flags | click.get_current_context().meta


@root.command()
@click.option("--min-sqnr", type=float)
@config_flag
def second(min_sqnr):
    return min_sqnr


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(text, *words, file="calib.toml"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(text)
        return root.main(list(words), standalone_mode=False)

    return invoke


def test_one_file_serves_every_command_and_flags_win(run):
    text = 'data = "missing"\nlimit = 5\nmin_sqnr = 20\nexclude = "Conv"\nno-search = true\nskip-bad = true'

    flags = run(text, "first", "--data", ".", "--limit", "7")

    assert (flags["folder"], flags["exclude"], flags["search"]) == (Path(), ("Conv",), False)
    assert flags["data_options"] == DataOptions(limit=7, skip_bad=True)
    assert run(text, "second") == 20


def test_paths_are_relative_to_the_file_and_tables_pass_through(run):
    text = """
        data = "."
        loader = "mine.py:feeds"
        preprocess = "processor.json"
        size = [48, 320]
        mean = [0.5, 0.25, 0]
        input = { sr = 16000, h = "h.npy", on = true }
        [[rules]]
        match = "head"
        [outputs.boxes]
        min-sqnr = 30
    """

    flags = run(text, "first", "--config", "ci/settings.toml", file="ci/settings.toml")

    assert flags["folder"] == Path("ci")
    assert flags["data_options"] == DataOptions(
        loader=str(Path("ci/mine.py:feeds")),
        preprocess=str(Path("ci/processor.json")),
        size=(48, 320),
        mean=(0.5, 0.25, 0),
        inputs=(("sr", "16000"), ("h", str(Path("ci/h.npy"))), ("on", "true")),
    )
    assert flags["calib.config"] == Path("ci/settings.toml")
    assert (flags["calib.rules"], flags["calib.outputs"]) == ([{"match": "head"}], {"boxes": {"min-sqnr": 30}})


@pytest.mark.parametrize(
    "text", ["limit = -1", "limit = 1.5", "limit = true", 'bgr = "no"', 'resize = "fit"', "size = 0", 'data = ["a"]']
)
def test_a_bad_value_names_the_file(text, run):
    with pytest.raises(InputError, match=rf"calib\.toml: {text.split()[0]}"):
        run(text, "first")
