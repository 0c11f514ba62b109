import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from calib import landing
from calib.errors import InputError
from calib.files import Outputs, check_output_folder, write_text
from calib.scratch import Scratch

EARLIER = {"model": "old", "out/kept": "mine", "out/sub/a": "old", "report": "old"}


@pytest.fixture
def here(tmp_path):
    for name, text in EARLIER.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()}


def write_all(here):
    with Outputs() as outputs:
        model = outputs.file(here / "model")
        model.write_text("new")
        model.with_name("model.data").write_text("new")
        for name in ("out", "fresh"):
            folder = outputs.folder(here / name)
            (folder / "sub").mkdir()
            (folder / "sub" / "a").write_text("new")
        write_text(outputs.file(here / "report"), "new")
        assert (here / "report").read_text() == "old"


def test_outputs_land_together(here):
    write_all(here)

    written = ["model", "model.data", "out/sub/a", "fresh/sub/a", "report"]
    assert contents(here) == EARLIER | dict.fromkeys(written, "new")


@pytest.mark.parametrize("links", [True, False], ids=["hard-links", "none"])
@pytest.mark.parametrize("error", [PermissionError(13, "no"), KeyboardInterrupt()], ids=["refused", "interrupted"])
@pytest.mark.parametrize("name", ["model.data", "model", "out/sub/a", "fresh", "report"])
def test_a_failure_at_any_step_leaves_the_earlier_files(name, error, links, here, monkeypatch):
    replace, failures = Path.replace, [error]

    def failing(source, path):
        if path == here / name and failures:
            raise failures.pop()
        return replace(source, path)

    def no_links(*args, **kwargs):
        raise OSError(95, "not supported")

    monkeypatch.setattr(Path, "replace", failing)
    if not links:
        monkeypatch.setattr(os, "link", no_links)

    with pytest.raises((InputError, KeyboardInterrupt)):
        write_all(here)

    assert not failures and contents(here) == EARLIER


@pytest.mark.parametrize("swaps", [True, False], ids=["swapped", "in-place"])
@pytest.mark.parametrize("fails", [True, False], ids=["fails", "lands"])
def test_a_folder_changes_whole_or_not_at_all_even_from_inside(swaps, fails, here, monkeypatch):
    replace = Path.replace

    def refused(*_):
        raise PermissionError(13, "no")

    monkeypatch.chdir(here / "out")
    monkeypatch.setattr(Path, "replace", lambda a, b: (refused if fails and b.name == "b.onnx" else replace)(a, b))
    if not swaps:
        monkeypatch.setattr(landing, "_swap", refused)

    with pytest.raises(InputError) if fails else nullcontext(), Outputs() as outputs:
        draft = outputs.folder(Path("../out"))
        for name in ("a.onnx", "b.onnx"):
            (draft / name).write_text("new")
        outputs.supersede(Path("../out"), [Path("../out/sub/a")])

    changed = {"a.onnx": "new", "b.onnx": "new"}
    assert contents(Path()) == {"kept": "mine"} | ({"sub/a": "old"} if fails else changed)
    assert sorted(path.name for path in here.iterdir()) == ["model", "out", "report"]


def test_errors_name_the_real_path(here):
    with pytest.raises(InputError) as caught, Outputs() as outputs:
        outputs.file(here / "model").write_text("new")
        write_text(outputs.folder(here / "fresh") / "missing" / "a", "new")

    assert caught.value.subject == str(here / "fresh" / "missing" / "a")
    assert contents(here) == EARLIER


def test_a_file_never_replaces_a_folder(here):
    with pytest.raises(InputError, match="this is a folder"):
        write_text(here / "out", "new")

    assert contents(here) == EARLIER


def test_an_output_folder_holds_no_input(here):
    check_output_folder(here / "out", [here / "model"])
    for path, message in (("out", "replace an input"), ("model", "not a folder"), ("no/such", "cannot be written")):
        with pytest.raises(InputError, match=message):
            check_output_folder(here / path, [here / "out" / "sub" / "a"])


@pytest.mark.skipif(os.name != "posix", reason="file locks")
def test_drafts_are_removed_once_their_run_is_killed_and_no_sooner(here):
    code = "import sys, pathlib, calib.scratch as s; d = s.Scratch(pathlib.Path(sys.argv[1])); print(d.path); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-uc", code, here], stdin=pipe, stdout=pipe, text=True) as process:
        draft = Path(process.stdout.readline().strip())
        Scratch(here).close()
        assert draft.is_dir()
        process.kill()

    write_text(here / "report", "old")

    assert contents(here) == EARLIER and not draft.parent.exists()
