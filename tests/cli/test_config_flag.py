from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from calib.data.options import DataOptions
from calib.errors import InputError
from calib_cli.config_flag import config_flag, reported_config_flag
from calib_cli.data_flags import data_flags
from calib_cli.group import cli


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


@root.command()
@click.option("--ignore-output", multiple=True)
@click.option("--metric")
@reported_config_flag
def third(metric, notes, ignore_output):
    return metric, notes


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


def test_what_the_file_set_is_named_unless_a_flag_replaced_it(run, capsys):
    text = '[tool.calib]\nmin-sqnr = 5\nlimit = 3\nignore-output = ["y"]\n[tool.calib.outputs.z]\nmin-sqnr = 1'

    run(text, "second", file="pyproject.toml")
    run(text, "second", "--min-sqnr", "30", file="pyproject.toml")
    _, notes = run(text, "third", file="pyproject.toml")

    assert capsys.readouterr().err == "Note: pyproject.toml set min-sqnr = 5.\n"
    assert notes == ('pyproject.toml set ignore-output = ["y"], outputs.z = {"min-sqnr": 1}.',)


def test_a_metric_is_beside_the_file(run):
    metric, _ = run('metric = "mine.py:score"', "third", "--config", "ci/a.toml", file="ci/a.toml")

    assert metric == str(Path("ci/mine.py:score"))


@pytest.mark.parametrize(("words", "runs"), [([], False), (["--config", "calib.toml"], True), (["--data", "."], True)])
def test_a_bare_inspect_runs_no_loader(words, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("calib.toml").write_text('data = "."\nloader = "mine.py:feeds"')
    Path("mine.py").write_text("open('ran', 'w').close()")

    result = CliRunner().invoke(cli, ["inspect", str(Path(__file__).parents[1] / "stored/v1/model.onnx"), *words])

    assert (Path("ran").exists(), "The loader was not run" in result.output) == (runs, not runs)
