"""calib replaces only the files that the user named, and those that it wrote."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
from calib.collect.file import load_statistics, save_checkpoint
from calib.rewrite.authorship import own_files
from calib.seal import SEAL_BYTES
from decoders import write_folder, write_text
from graphs import mlp, noise, normal, outputs, parse

STORED = Path(__file__).with_name("stored") / "v1"
STATIC, OTHER = (calib.Options(activations="static", per_tensor=one) for one in (False, True))


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def refused(job, *names):
    before = contents(".")
    with pytest.raises(calib.InputError) as caught:
        job()
    assert all(name in caught.value.subject for name in names) and contents(".") == before


def unseal(graph):
    """To what release 0.1 would have written."""
    model = onnx.load(graph, load_external_data=False)
    model.DiscardUnknownFields()
    del model.graph.metadata_props[:]
    Path(graph).write_bytes(model.SerializeToString())
    if (data := Path(f"{graph}.data")).exists():
        data.write_bytes(data.read_bytes()[:-SEAL_BYTES])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)
    onnx.save(mlp(rng), root / "model.onnx", save_as_external_data=True, location="weights")
    calib.collect_statistics(root / "model.onnx", noise(rng, 1, 4, 32), root / "model.stats")
    for name, layout in (("lm", "optimum"), ("merged", "merged"), ("web", "transformers.js")):
        write_folder(root / name, layout)
        put(root / name / "README.md", "The card")
        calib.run(root / name, write_text(root / "text.txt"), root / f"{name}-out", save_plan=root / f"{name}.json")
        folder_job(root / name, root / f"{name}-out")  # as the tests do, so that the card holds no figures
    return root


@pytest.fixture(autouse=True)
def here(sources, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sources, tmp_path / "here"))


def file_job(options=STATIC, **others):
    return calib.quantize("model.onnx", "model.stats", options=options, **others)


def with_companions(options=STATIC):
    return file_job(options, save_plan="plan.json", export_encodings="enc.json")


def folder_job(source="lm", output="lm-out", **others):
    return calib.quantize(source, output=output, plan=f"{source}.json", **others)


MADE_UP = ["model.int8.onnx", "model.int8.onnx.data", "enc.1.0.0.json", "enc.float.onnx", "enc.float.onnx.data"]


@pytest.mark.parametrize("name", [*MADE_UP, "plan.json.rounding"])
def test_a_made_up_name_replaces_no_file_and_no_link(name):
    put(name)
    refused(with_companions, name)
    Path(name).unlink()
    Path(name).symlink_to("nowhere")
    refused(with_companions, name)


@pytest.mark.parametrize("name", MADE_UP)
def test_a_file_that_was_edited_is_the_users(name):
    with_companions()
    if name.endswith(".onnx"):
        model = onnx.load(name, load_external_data=False)
        model.DiscardUnknownFields()
        onnx.helper.set_model_props(model, {"author": "me"})
        Path(name).write_bytes(model.SerializeToString())
    else:
        Path(name).write_bytes(Path(name).read_bytes().replace(b"1", b"2", 2))

    refused(with_companions, name)


@pytest.mark.parametrize("sealed", [True, False], ids=["sealed", "released"])
def test_a_second_run_replaces_the_files_of_the_first(sealed):
    with_companions()
    for graph in () if sealed else ("model.int8.onnx", "enc.float.onnx"):
        unseal(graph)
    before = contents(".")

    with_companions(OTHER)

    after = contents(".")
    assert after.keys() == before.keys() and all(after[name] != before[name] for name in MADE_UP)


def test_a_float_model_is_not_taken_for_the_graph_of_released_encodings():
    with_companions()
    unseal("enc.float.onnx")
    model = onnx.load("enc.float.onnx")
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == "w1")
    weights.raw_data = (onnx.numpy_helper.to_array(weights) + np.float32(1e-3)).tobytes()
    onnx.save(model, "enc.float.onnx")

    refused(with_companions, "enc.float.onnx")


def test_a_named_file_is_replaced_but_not_its_data_nor_what_it_links_to():
    put("mine")
    os.link("mine", "hard.onnx")
    Path("soft.onnx").symlink_to("mine")
    put("other.onnx.data")

    for name in ("hard.onnx", "soft.onnx"):
        onnx.checker.check_model(file_job(output=name).path)

    assert Path("mine").read_text() == "mine"
    refused(lambda: file_job(output="other.onnx"), "other.onnx.data")


def test_only_calibs_models_are_known_by_their_content():
    text = "g (float[1,2] x) => (float[1,2] y) { w = DequantizeLinear(w_q, scale, zero)  y = MatMul(x, w) }"
    onnx.save(parse(text, w_q=np.eye(2, dtype=np.int8), scale=np.float32(1), zero=np.int8(0)), "theirs.onnx")

    assert own_files(STORED / "quantized.onnx") == [STORED / "quantized.onnx"]
    assert not own_files(STORED / "model.onnx") and not own_files(Path("theirs.onnx"))


@pytest.mark.parametrize("options", [{"activations": "dynamic"}, {"weights": "float16"}], ids=["integer", "float16"])
def test_a_released_model_with_no_quantizer_nodes_is_known(options, rng):
    text = "g (float[5,1,16] x) => (float[5,1,1,16] y) { y = LSTM<hidden_size=16>(x, w, r) }"
    onnx.save(parse(text, w=normal(rng, 1, 64, 16), r=normal(rng, 1, 64, 16)), "lstm.onnx")
    calib.collect_statistics("lstm.onnx", noise(rng, 5, 1, 16), "lstm.stats")
    unseal(path := calib.quantize("lstm.onnx", "lstm.stats", options=calib.Options(**options)).path)

    assert own_files(path) == [path]


def test_a_refusal_comes_before_any_sample_is_read():
    put("model.int8.onnx")

    refused(lambda: calib.run("model.onnx", map(pytest.fail, ["read"])), "model.int8.onnx")


def test_collect_takes_only_a_checkpoint_for_its_own(rng):
    def collect():
        calib.collect_statistics("model.onnx", noise(rng, 1, 4, 32), "new.stats")

    put("new.stats.checkpoint")
    refused(collect, "new.stats.checkpoint")
    save_checkpoint(load_statistics(Path("model.stats")), Path("new.stats.checkpoint"), {})
    collect()
    assert not Path("new.stats.checkpoint").exists()


def test_the_default_profile_replaces_no_other_json():
    put("profile.json", "{}")

    refused(calib.profile_machine, "profile.json")


@pytest.mark.parametrize(
    "name", ["README.md", "config.json", "model.onnx", "Model.ONNX", "onnx/model_q4.onnx", "added_tokens.json"]
)
def test_a_folder_with_a_file_of_the_users_in_the_way_is_refused(name):
    for folder in ("lm-out", "project"):
        put(f"{folder}/{name}")
        refused(lambda: folder_job(output=folder), f"{folder}/{name}")  # noqa: B023


def test_a_copy_that_the_user_made_of_a_graph_is_not_removed():
    shutil.copy("lm-out/model.onnx", "lm-out/kept.onnx")

    refused(folder_job, "kept.onnx")


@pytest.mark.parametrize("target", ["../web/onnx", "../web-out/onnx", "../nowhere"])
def test_nothing_is_written_through_a_linked_folder(target):
    Path("out").mkdir()
    Path("out/onnx").symlink_to(target)

    refused(lambda: folder_job("web", "out"), "out/onnx")


def test_a_manifest_reaches_no_file_outside_its_folder():
    manifest = json.loads(Path("lm-out/.calib-files.json").read_text())
    manifest["sealed"] += ["../merged-out/decoder_model_merged.onnx", str(Path("web-out/onnx/model.onnx").resolve())]
    put("lm-out/.calib-files.json", json.dumps(manifest))
    before = contents("merged-out"), contents("web-out")

    folder_job()

    assert (contents("merged-out"), contents("web-out")) == before


@pytest.mark.parametrize("name", ["config.json", "genai_config.json"])
def test_a_plan_takes_no_name_that_a_loader_opens(name):
    refused(lambda: folder_job(output="new", save_plan=f"new/{name}"), name)


@pytest.mark.parametrize("first", ["lm", "web"])
def test_a_later_model_takes_the_place_of_an_earlier_one_and_added_files_stay(first):
    folder, added = Path(f"{first}-out"), {"results.csv": b"mine", ".git/HEAD": b"mine"}
    for name in added:
        put(folder / name)
    identity = folder.stat().st_ino

    folder_job("merged", folder)

    assert contents(folder) == contents("merged-out") | added
    assert folder.stat().st_ino == identity and not (folder / "onnx").exists()


def test_an_equal_file_of_the_users_stays_theirs():
    put("project/README.md", "The card")
    folder_job(output="project")
    Path("lm/README.md").unlink()

    folder_job(output="project")

    assert Path("project/README.md").read_text() == "The card"


def test_a_released_folder_is_replaced_and_loses_what_was_leaked_into_it():
    wanted = contents("lm-out")
    unseal("lm-out/model.onnx")
    Path("lm-out/.calib-files.json").unlink()
    for name in ("lm/data/chats.jsonl", "lm-out/data/chats.jsonl", "lm-out/results.csv", "lm-out/README.md"):
        put(name)
    refused(folder_job, "README.md")
    put("lm-out/README.md", "The card")

    folder_job()

    assert contents("lm-out") == wanted | {"results.csv": b"mine"}


def test_a_sealed_model_runs_and_keeps_its_metadata(rng):
    path = file_job().path

    assert not onnx.load(path).metadata_props
    assert np.isfinite(outputs(path, noise(rng, 1, 4, 32))[0]).all()
