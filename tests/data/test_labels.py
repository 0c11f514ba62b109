from pathlib import Path

import numpy as np
import pytest

from calib.data.open import open_dataset
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.runtime.session import Session


def labels(dataset):
    return [sample.label for sample in dataset]


@pytest.fixture
def pets(put, model):
    for name in ("cat/a.npy", "cat/b é.npy", "dog/c.npy"):
        put(name, np.ones(1))
    return model("float[1] x")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "file,label\ndog/c.npy,0\ncat/a.npy,2\ncat/b é.npy,2\n"),
        ("l.csv", "\ufeffMy labels\r\n\r\nLabel;File\r\n2;a.npy\r\n2;b e\u0301.npy\r\n0;c.npy\r\n;\r\n"),
        ("l.csv", "data\\cat\\a.npy,2\ndata\\cat\\b é.npy,2\ndata\\dog\\c.npy,0\n"),
        ("l.csv", "id,kind\na,2\nb é,2\nc,0\n"),
        ("l.tsv", "folder\tlabel\ncat\t2\ndog\t0\n"),
        ("l.txt", "a.npy 2\nb é.npy 2\nc.npy 0\n"),
        ("l.txt", "dog\nbird\ncat\n"),
        ("l.txt", "2\n2\n0\n"),
        ("l.npy", np.array([2, 2, 0])),
        ("l.json", '["dog", "bird", "cat"]'),
        ("l.json", '{"cat": 2, "dog": 0}'),
        ("config.json", '{"id2label": {"0": "dog", "1": "bird", "2": "cat"}}'),
    ],
)
def test_label_files(name, text, pets, put, folder, load):
    dataset = load(folder, pets, labels=put(name, text))

    assert dataset.labelled and labels(dataset) == [2, 2, 0]
    assert dataset.warnings == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.npy,2\nc.npy,0\n", "b é.npy: has no label"),
        ("file,label\ndog/a.npy,0\n", r"cat/a\.npy: has no label"),
        ("file,label\na.npy,3\n", "3 is not a class index from 0 to 2"),
        ("file,label\na.npy,cat\n", r"l\.csv:2: 'cat' is not a class index"),
        ("file,label\na.npy,1\na.npy,2\n", r"l\.csv:3: 'a\.npy' has two classes"),
        ("label\n1\n2\n", "2 labels for 3 samples"),
        ("file;label\na.npy;1.000\n", "may separate thousands"),
        ("file,label\na.npy,2\nc.npy,2\nTotal,4\n", r"l\.csv:4: looks like a row of totals"),
        ("", "no labels"),
    ],
)
def test_labels_that_do_not_fit(text, message, pets, put, folder, load):
    with pytest.raises(InputError, match=message):
        load(folder, pets, labels=put("l.csv", text))


def test_calibration_data_needs_no_labels(pets, put, folder):
    options = DataOptions(labels=put("l.csv", "file,label\nelsewhere.npy,1\n"))

    dataset = open_dataset(folder, pets, options, labels=False)

    assert not dataset.labelled and labels(dataset) == [None] * 3 and dataset.warnings == []


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["0", "1", "2"], [0, 1, 2]), (["1", "2", "3"], None), (["0", "1"], None), (["bird", "cat", "dog"], None)],
)
def test_folder_names_are_labels_only_when_that_is_no_guess(folders, expected, model, put, folder, load):
    for name in folders:
        put(f"{name}/a.npy", np.ones(1))

    dataset = load(folder, model("float[1] x"))

    assert labels(dataset) == (expected or [None] * len(folders))
    assert any("would be a guess" in warning for warning in dataset.warnings) == (expected is None)


def test_labels_inside_a_stack_follow_their_rows_into_a_fixed_batch(model, put, load):
    stack = put("all.npz", {"x": np.arange(3).reshape(3, 1), "y": np.array([2, 0, 1])})

    dataset = load(stack, model("float[2,1] x"), label_column="y")

    assert labels(dataset) == [2, 0, 1]
    assert dataset.read(1).feed["x"].tolist() == [[1], [1]]


def test_a_column_of_class_names_needs_their_order(model, put, load):
    table, path = put("t.csv", "a,label\n1,cat\n2,dog\n"), model("float[N,1] x")

    assert not load(table, path).labelled
    assert labels(load(table, path, labels=put("classes.txt", "dog\ncat\n"))) == [1, 0]
    with pytest.raises(InputError, match="'cat' is not a class index"):
        load(table, path, label_column="label")


def test_a_model_that_is_no_classifier_gets_no_labels_unasked(model, put, load):
    assert not load(put("t.csv", "a,label\n1,0\n"), model("float[N,1] x", "float[N,S,8] y")).labelled


@pytest.mark.parametrize(("name", "right"), [("cnn", 160), ("transformer", 157)])
def test_the_sample_models_know_their_labels(name, right, load):
    folder = Path(__file__).parents[2] / "sample_models" / name
    session = Session(folder / "model.onnx")

    dataset = load(folder / "data", folder / "model.onnx", labels=folder / "labels.csv")

    assert sum(session.run(sample.feed)["logits"].argmax() == sample.label for sample in dataset) == right


@pytest.mark.parametrize("output", ["float[N,1] y", "float[N] y"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.csv", "file,target\na.npy,1013\nb é.npy,-3.75\nc.npy,1\n"),
        ("l.csv", "file;target\na.npy;1013\nb é.npy;-3,75\nc.npy;1\n"),
        ("l.txt", "a.npy 1013\nb é.npy -3.75\nc.npy 1\n"),
        ("l.txt", "1.013e+03\n-3.75e+00\n1.0e+00\n"),
        ("l.npy", np.array([[1013], [-3.75], [1]])),
    ],
)
def test_an_output_of_one_value_has_real_labels(name, content, output, pets, model, put, folder, load):
    found = labels(load(folder, model("float[1] x", output), labels=put(name, content)))

    assert found == [1013, -3.75, 1] and list(map(type, found)) == [float, float, int]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.npy", np.array([[0.5, 2], [3, 4], [5, 6]])),
        ("l.txt", "0.5 2\n3 4\n5 6\n"),
        ("l.json", "[[0.5,2],[3,4],[5,6]]"),
    ],
)
def test_an_output_of_several_values_has_rows_for_labels(name, content, pets, model, put, folder, load):
    dataset = load(folder, model("float[1] x", "float[N,2] y"), labels=put(name, content))

    assert labels(dataset) == [(0.5, 2), (3, 4), (5, 6)]


def test_real_labels_in_the_data(model, put, load):
    table = put("t.csv", "a;label\n1,5;3,75\n2;-2\n")
    stack = put("s.npz", {"x": np.ones((2, 1)), "label": np.array([[1.5, 2], [3, 4]])})

    assert labels(load(table, model("float[N,1] x", "float[N,1] y"))) == [3.75, -2]
    assert labels(load(stack, model("float[N,1] x", "float[N,2] y"))) == [(1.5, 2), (3, 4)]
    assert not load(table, model("float[N,1] x")).labelled
