"""Names on the hub, with a folder standing in for it and a script for optimum's exporter."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import onnx
import pytest
import yaml
from click.testing import CliRunner

import calib
from calib.hub_name import HubName, hub_name
from calib.job import Job
from calib.jobs.given_model import opened
from calib_cli.group import cli
from decoders import decoder, write_folder, write_text

COMMIT = "c0ffee" + "0" * 34
FAST = calib.Options(effort="fast")
EXPORTER = """
import json, os, pathlib, shutil, sys
source, target = pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[-1])
if "auto_map" in (source / "config.json").read_text():
    raise ValueError("Please pass the argument `trust_remote_code=True`")
target.mkdir()
shutil.copy(source / "model.safetensors", target / "model.onnx")
with open(os.environ["EXPORTS"], "a") as log:
    print(json.dumps([os.environ.get("HF_HUB_OFFLINE"), *sys.argv[3:-1]]), file=log)
"""


class RepositoryNotFoundError(OSError):
    pass


class Hub:
    def __init__(self, root):
        self.repository, self.snapshot = root / "hub", root / "cache/models--me--tiny/snapshots" / COMMIT
        self.fetched, self.is_online = [], True

    def snapshot_download(self, repository, revision, allow_patterns):
        if repository != "me/tiny":
            raise RepositoryNotFoundError(401)
        if not (self.snapshot / allow_patterns).exists():
            self.hf_hub_download(repository, allow_patterns, COMMIT)
        return str(self.snapshot)

    def list_repo_files(self, repository, revision):
        self._connect(revision)
        return [file.relative_to(self.repository).as_posix() for file in self.repository.rglob("*") if file.is_file()]

    def hf_hub_download(self, repository, name, revision):
        self._connect(revision)
        (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.repository / name, self.snapshot / name)
        self.fetched.append(name)

    def _connect(self, revision):
        assert revision == COMMIT
        if not self.is_online:
            raise ConnectionError("no route")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    found = Hub(tmp_path)
    for name in ("snapshot_download", "list_repo_files", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(found, name))
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "text.txt")
    return found


@pytest.fixture
def weights_only(hub):
    write_folder(hub.repository).joinpath("model.onnx").rename(hub.repository / "model.safetensors")
    (hub.repository / "pytorch_model.bin").write_bytes(b"a pickle")
    return hub.repository


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Installs the exporter, and gives how it has been called."""
    site = tmp_path / "site"
    for name, text in {
        "optimum/__init__.py": "",
        "optimum/exporters/onnx/__main__.py": EXPORTER,
        "optimum_onnx-0.1.0.dist-info/METADATA": "Name: optimum-onnx\nVersion: 0.1.0\n",
    }.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("EXPORTS", str(site / "log"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return lambda: [*map(json.loads, (site / "log").read_text().splitlines())]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("hf://me/tiny-1.0", HubName("me/tiny-1.0")),
        (Path("hf://me/tiny@v1"), HubName("me/tiny", "v1")),
        ("hf://me/tiny@refs/pr/3/onnx/model.onnx", HubName("me/tiny", "refs/pr/3", "onnx/model.onnx")),
        ("hf://me/tiny@a%2Fb", HubName("me/tiny", "a/b")),
        ("me/tiny", None),
        ("./hf://me/tiny", None),
    ],
)
def test_only_the_prefix_makes_a_name(given, name):
    assert hub_name(given) == name


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("hf://tiny", "Write hf://OWNER/NAME"),
        ("hf://me/tiny/../x.onnx", "Write hf://OWNER/NAME"),
        ("hf://me/other", "the hub has no such model"),
        ("hf://me/tiny/modle.onnx", "Did you mean 'model.onnx'"),
        ("me/tiny", "write hf://me/tiny"),
        ("https://huggingface.co/me/tiny", "write hf://me/tiny"),
    ],
)
def test_a_wrong_name_is_explained(model, message, hub):
    write_folder(hub.repository)

    with pytest.raises(calib.InputError, match=message):
        calib.run(model, "text.txt")


def test_a_name_becomes_a_folder_that_is_ready_to_publish(hub, tmp_path):
    root = write_folder(hub.repository, "transformers.js")
    (root / "README.md").write_text("---\nlicense: mit\nbase_model: older\n---\n# Tiny\n")
    (root / "model.safetensors").touch()
    words = ["run", "hf://me/tiny", "--data", str(tmp_path / "text.txt"), "--effort", "fast", "--report", "r.json"]

    assert CliRunner().invoke(cli, words).exit_code == 0

    settings = {"README.md", "config.json", "tokenizer.json", "tokenizer_config.json"}
    assert set(hub.fetched) == settings | {"onnx/model.onnx", "onnx/model.onnx_data"}
    report, card = json.loads(Path("r.json").read_text()), Path("tiny-int8/README.md").read_text()
    assert report["settings"]["source"] == f"hf://me/tiny@{COMMIT}"
    metadata = {"license": "mit", "base_model": "me/tiny", "base_model_relation": "quantized"}
    assert yaml.safe_load(card.split("---")[1]) == metadata
    divergence = report["comparison"]["tasks"][0]["figures"][0]["value"]
    for part in ("# Tiny", COMMIT, "**passed**", f"| {divergence:.4g} |", "calib run hf://me/tiny --data text.txt"):
        assert part in card
    assert str(tmp_path) not in card


def test_without_a_network_the_cache_serves(hub):
    write_folder(hub.repository)
    hub.is_online = False
    with pytest.raises(calib.InputError, match=r"cannot be downloaded \(no route\)"), opened("hf://me/tiny", Job()):
        pass
    for hub.is_online in (True, False):
        with opened("hf://me/tiny", Job()) as given:
            assert (given.path, len(given.notes)) == (hub.snapshot, 1 if hub.is_online else 2)


def test_graphs_of_a_repository_are_compared_as_its_language_model(hub):
    root = write_folder(hub.repository, "transformers.js")
    onnx.save(decoder(seed=1), root / "onnx/model_q4.onnx")

    report = calib.compare_files("hf://me/tiny/onnx/model.onnx", "hf://me/tiny/onnx/model_q4.onnx", "text.txt")

    assert not report.passed and "Perplexity" in [figure.name for figure in report.comparison.tasks[0].figures]
    with pytest.raises(calib.InputError, match=r"as in hf://me/tiny/onnx/model_q4\.onnx"):
        calib.compare_files("hf://me/tiny", "hf://me/tiny", "text.txt")


def test_without_the_exporter_its_command_is_given_before_any_weights_are_fetched(weights_only, hub, monkeypatch):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    command = "optimum-cli export onnx --model me/tiny --task text-generation-with-past --library-name transformers"

    with pytest.raises(calib.InputError, match=command):
        calib.run("hf://me/tiny", "text.txt")

    assert "model.safetensors" not in hub.fetched


def test_safetensors_of_the_hub_are_exported_once(weights_only, hub, exports):
    for _ in range(2):
        with opened("hf://me/tiny", Job()) as given:
            assert {"model.onnx", "tokenizer.json"} <= {file.name for file in given.path.iterdir()}

    assert exports() == [[None, "--task", "text-generation-with-past", "--library-name", "transformers"]]
    assert "pytorch_model.bin" not in hub.fetched


def test_a_folder_is_exported_offline_and_only_as_the_float_model(weights_only, exports):
    assert calib.run(weights_only, "text.txt", options=FAST).passed and Path("hub-int8/model.onnx").exists()
    assert exports()[0][0] == "1"
    with pytest.raises(calib.InputError, match="in the float model's folder"):
        calib.run(weights_only, "text.txt", weights_only / "out")
    with pytest.raises(calib.InputError, match=r"there is no \.onnx file"):
        calib.compare_files("hub-int8", weights_only, "text.txt")


def test_a_model_that_needs_its_own_code_is_refused(weights_only, exports):
    (weights_only / "config.json").write_text('{"auto_map": {}}')

    with pytest.raises(calib.InputError, match="running code that comes with it"):
        calib.run("hf://me/tiny", "text.txt")


def test_a_card_has_one_section_and_one_of_the_users_is_left_alone(hub):
    source = write_folder(hub.repository)
    (source / "README.md").write_text("# Tiny\n\n<!-- calib -->\nOld figures\n<!-- /calib -->\n")
    for _ in range(2):
        calib.run(source, "text.txt", "out", options=FAST, thresholds=calib.Thresholds(max_kl=0))
    card = Path("out/README.md").read_text()
    assert card.count("## Quantization") == 1 and "Old" not in card and "**did not pass**" in card

    (source / "README.md").unlink()
    Path("out/README.md").write_text("Mine")
    report = calib.run("hf://me/tiny", "text.txt", "out", options=FAST)
    assert Path("out/README.md").read_text() == "Mine" and "README.md" in report.warnings[-1]
