import pytest

from calib.config import find_settings, read_settings
from calib.errors import InputError, suggest


def test_calib_toml_wins_and_other_projects_are_left_alone(tmp_path):
    assert find_settings(tmp_path) is None
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]\n")
    assert find_settings(tmp_path) is None
    (tmp_path / "pyproject.toml").write_text("[tool.calib]\nmin_sqnr = 20\n")
    assert read_settings(find_settings(tmp_path), ["min-sqnr"]).flags == {"min-sqnr": 20}
    (tmp_path / "calib.toml").write_text("\ufeff", encoding="utf-8")
    assert find_settings(tmp_path) == tmp_path / "calib.toml"
    assert read_settings(tmp_path / "calib.toml", []).flags == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min-sqrn = 1", "unknown setting 'min-sqrn'. Did you mean 'min-sqnr'"),
        ("min-sqnr = 1\nmin_sqnr = 2", "set twice"),
        ("min-sqnr = high", "not valid TOML.*line 1"),
        ("[rules]", r"\[\[rules\]\]"),
        ("outputs = 1", r"\[outputs.NAME\]"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "calib.toml").write_text(text)

    with pytest.raises(InputError, match=rf"calib\.toml: .*{message}"):
        read_settings(tmp_path / "calib.toml", ["min-sqnr"])


def test_suggest():
    assert suggest("LOGIT", ["logits", "boxes"]) == "Did you mean 'logits'?"
    assert suggest("z", ["logits", "boxes"]) == "Choose from logits, boxes."
