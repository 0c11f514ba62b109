import json
from pathlib import Path

import pytest

import calib
from calib.folders.layout import open_folder
from calib.folders.output import FolderWriter


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))


def writer(root):
    put(root, {"model.onnx": ""})
    return FolderWriter(open_folder(root), {root / "model.onnx": [root / "model.onnx"]}, None, "same")


def copied(root, tmp_path):
    (draft := tmp_path / "draft").mkdir()
    writer(root).write_rest([], draft)
    assert not any(path.is_symlink() for path in draft.rglob("*"))
    return {path.relative_to(draft).as_posix() for path in draft.rglob("[!.]*") if path.is_file()}


def modules(**kinds):
    return [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def test_only_what_loaders_read_is_copied_and_the_rest_is_listed(root, tmp_path):
    needed = ["Readme.md", "LICENSE", "LICENSE-MIT", "notice.txt", "spiece.model", "merges.txt", "chat_template.jinja"]
    needed += ["processor_config.json", "additional_chat_templates/tools.jinja", "decoder_tokenizer/vocab.json"]
    private = ["chats.json", "license_plates.txt", "data/vocab.txt", "additional_chat_templates/chats.txt", "train.py"]
    put(root, dict.fromkeys([*needed, *private, "model.safetensors", ".env"], "{}"))

    assert copied(root, tmp_path) == set(needed)
    listed = "additional_chat_templates/chats.txt, chats.json, data/, license_plates.txt, model.safetensors, train.py"
    assert writer(root).notes == [f"Left out of the new folder: {listed}."]


def test_files_that_a_config_names_are_copied(root, tmp_path):
    needed = {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", None]}},
        "own.py": 'from .shared import x\nVOCAB_FILES_NAMES = {"vocab_file": "own.tiktoken"}',
        "genai_config.json": {
            "model": {"decoder": {"filename": "model.onnx"}, "speech": {"config_filename": "a.json"}}
        },
    } | dict.fromkeys(["shared.py", "own.tiktoken", "a.json"], "")
    put(root, needed | {"secrets.py": ""})

    assert copied(root, tmp_path) == needed.keys()


def test_modules_keep_their_weights_even_behind_a_link(root, tmp_path):
    needed = {
        "modules.json": modules(Transformer="", Pooling="pool", Dense="2_Dense", Router="3_Router", Normalize="none"),
        "3_Router/router_config.json": {"types": {"query_0_Dense": "Dense"}, "structure": {}},
    } | dict.fromkeys(
        ["2_Dense/config.json", "2_Dense/model.safetensors", "3_Router/query_0_Dense/pytorch_model.bin"], ""
    )
    put(root, needed | {"model.safetensors": "", "2_Dense/pairs.csv": ""})
    put(tmp_path, {"pooling/config.json": "", "pooling/letters.txt": ""})
    (root / "pool").symlink_to("../pooling")

    assert copied(root, tmp_path) == {*needed, "pool/config.json"}


def test_a_module_outside_the_folder_is_refused(root):
    put(root, {"modules.json": modules(Dense="../private")})

    with pytest.raises(calib.InputError, match="not in the folder"):
        writer(root)


def test_a_link_brings_no_other_file_along_under_a_loaders_name(root, tmp_path):
    put(tmp_path, dict.fromkeys(["letters.txt", "README.md", "LICENSE", "tokenizer.json"], "{}"))
    for name in ("README.md", "LICENSE", "tokenizer.json"):
        (root / name).symlink_to(Path("..", name))
    (root / "NOTICE").symlink_to("../letters.txt")

    assert copied(root, tmp_path) == {"LICENSE", "tokenizer.json"}
    (root / "vocab.txt").symlink_to("../letters.txt")
    with pytest.raises(calib.InputError, match=r"vocab\.txt: it is a link"):
        writer(root)


def test_a_hub_cache_gives_real_copies(tmp_path):
    root, names = tmp_path / "models--a--b/snapshots/c", {"config.json", "README.md", "tokenizer.json"}
    root.mkdir(parents=True)
    for blob, name in enumerate([*names, "chats.jsonl"]):
        put(root.parents[1], {f"blobs/{blob}": "{}"})
        (root / name).symlink_to(f"../../blobs/{blob}")

    assert copied(root, tmp_path) == names
