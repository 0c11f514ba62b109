import os
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest

import calib
from calib.errors import InputError
from calib.graph.files import load_model, model_files
from calib.runtime.session import Session

HEADER = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32)


def kept_in(tensor, location):
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=WEIGHTS.shape, data_type=1, data_location=1))
    tensor.external_data.add(key="location", value=str(location))


def save(folder, location="weights"):
    model = onnx.parser.parse_model(f"{HEADER} g (float[N,64] x) => (float[N,64] y) {{ y = MatMul(x, w) }}")
    kept_in(model.graph.initializer.add(name="w"), location)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    WEIGHTS.tofile(folder / "weights")
    return folder / "model.onnx"


def move_behind_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file, target)
    file.symlink_to(os.path.relpath(target, file.parent))


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "hub" / "models--a--b"


@pytest.fixture(params=["cache", "shared-blobs", "hard-link"])
def linked(request, repository, tmp_path):
    model = save(repository / "snapshots" / "0123" / "onnx")
    if request.param == "hard-link":
        os.link(model.with_name("weights"), tmp_path / "backup")
        return model
    move_behind_link(model, repository / "blobs" / "aa")
    move_behind_link(model.with_name("weights"), repository / "blobs" / "bb")
    if request.param == "shared-blobs":
        move_behind_link(repository / "blobs" / "bb", repository.parent / "blobs" / "cc" / "ccdd")
    return model


def test_linked_weights_are_read(linked):
    model, x = load_model(linked), np.ones((1, 64), np.float32)

    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), WEIGHTS)
    np.testing.assert_allclose(Session(model).run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)
    np.testing.assert_allclose(Session(linked).run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)
    assert model_files(linked) == [linked, linked.with_name("weights")]


def test_a_linked_model_gives_what_its_copy_gives(linked, tmp_path, rng):
    feeds = [{"x": row} for row in rng.standard_normal((20, 1, 64), np.float32)]
    written = []
    for model in (linked, save(tmp_path / "copy")):
        output = tmp_path / str(len(written)) / "out.onnx"
        output.parent.mkdir()
        assert calib.run(model, feeds, output, options=calib.Options(effort="fast", optimize="coverage")).passed
        written.append([file.read_bytes() for file in model_files(output)])

    assert written[0] == written[1]


@pytest.mark.parametrize("way", ["absolute", "dots", "link", "blob-link", "blobs-link", "dots-to-blob", "no-cache"])
def test_no_other_file_is_read(way, repository, tmp_path):
    folder, secret = repository / ("other" if way == "no-cache" else "snapshots") / "0123", tmp_path / "private" / "key"
    location = {"absolute": secret, "dots": os.path.relpath(secret, folder), "dots-to-blob": "../../blobs/key"}
    model = save(folder, location.get(way, "weights"))
    if way == "blobs-link":
        secret.parent.mkdir()
        (repository / "blobs").symlink_to(secret.parent)
    move_behind_link(folder / "weights", repository / "blobs" / "key" if "blob" in way or way == "no-cache" else secret)
    if way == "blob-link":
        move_behind_link(repository / "blobs" / "key", secret)

    with pytest.raises(InputError, match="leads out of its folder"):
        load_model(model)


def test_a_constant_in_a_function_is_held_to_the_same_rule(tmp_path):
    model = onnx.parser.parse_model(f"""{HEADER} g () => (float[64,64] y) {{ y = own.f() }}
        <domain: "own", opset_import: ["": 21]> f () => (y) {{ y = Constant<value = float {{0}}>() }}""")
    kept_in(model.functions[0].node[0].attribute[0].t, tmp_path / "weights")
    path = save(tmp_path / "model")
    path.write_bytes(model.SerializeToString())

    with pytest.raises(InputError, match="leads out of its folder"):
        load_model(path)
