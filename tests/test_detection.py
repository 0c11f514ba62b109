"""Detectors in each layout, from pictures and their labels to a verdict."""

import base64
import io
import json

import numpy as np
import onnx
import pytest
from PIL import Image

import calib
from graphs import ONE_THREAD, parse

COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval

# The pictures are 128 by 64 and are fed at 64 by 64: halved, with 16 rows of padding above.
FOUND = np.array([[8, 4, 56, 52, 0.9, 0], [70, 10, 120, 60, 0.8, 1], [60, 0, 80, 20, 0.6, 0]])
PICTURES = 12


def head(layout, found):
    """A model that finds the same boxes in any picture: the outputs' declarations, and their values."""
    fed = found[:, :4] / 2 + [0, 16, 0, 16]
    centred = np.hstack([(fed[:, :2] + fed[:, 2:]) / 2, fed[:, 2:] - fed[:, :2]])
    scores = np.eye(2)[found[:, 5].astype(int)] * found[:, 4:5]
    if layout == "queries":
        chances = np.pad(np.hstack([scores, 1 - found[:, 4:5]]), [(0, 7), (0, 0)]) + 1e-6
        chances[len(found) :, 2] = 1
        return {"logits": np.log(chances)[None] + 5, "pred_boxes": np.pad(centred, [(0, 7), (0, 0)], "edge")[None] / 64}
    if layout == "best":
        return {"y": np.hstack([fed, found[:, 4:]])[None]}
    rows = np.hstack([centred, scores] if layout == "anchors last" else [centred, np.ones((len(found), 1)), scores])
    table = np.pad(rows, [(0, 60), (0, 0)])
    return {"y": (table.T if layout == "anchors last" else table)[None]}


def detector(path, layout, found, is_named=True):
    values = {name: array.astype(np.float32) for name, array in head(layout, found).items()}
    outputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in values.items())
    picks = "s = Flatten(c)  v, i = TopK(s, one)  f = Cast<to=1>(i)  m = ReduceMean<keepdims=0>(f)"
    body = picks if layout == "best" else "m = ReduceMean<keepdims=0>(c)"
    ends = "  ".join(f"{name} = Add({name}_values, nothing)" for name in values)
    text = f"""g (float[1,3,64,64] images) => ({outputs}) <float zero = {{0}}, int64[1] one = {{1}}> {{
        c = Conv(images, w)  {body}  nothing = Mul(m, zero)  {ends} }}"""
    constants = {f"{name}_values": array for name, array in values.items()}
    model = parse(text, w=np.ones((1, 3, 1, 1), np.float32), **constants)
    if is_named:
        model.metadata_props.add(key="names", value="{0: 'cat', 1: 'dog'}")
    onnx.save(model, path)
    return path


@pytest.fixture
def dataset(tmp_path, rng):
    """data.yaml, and each validation picture's true boxes."""
    truths = FOUND[:2, :4] + rng.normal(0, 2, (PICTURES, 2, 4)).clip(-3.9, 3.9)
    for part in ("train", "val"):
        for kind in ("images", "labels"):
            (tmp_path / kind / part).mkdir(parents=True)
        for number, boxes in enumerate(truths):
            Image.fromarray(rng.integers(0, 255, (64, 128, 3), np.uint8)).save(
                tmp_path / f"images/{part}/{number:02}.png"
            )
            rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / [128, 64, 128, 64]
            lines = (" ".join(map(str, [kind, *row])) for kind, row in enumerate(rows.tolist()))
            (tmp_path / f"labels/{part}/{number:02}.txt").write_text("\n".join(lines))
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]\n")
    return tmp_path / "data.yaml", truths


def by_pycocotools(truths, found):
    def entry(picture, box, kind):
        return {"image_id": picture, "category_id": int(kind), "bbox": [*box[:2], *(box[2:4] - box[:2])], "area": 1}

    labels = [entry(picture, box, kind) for picture, boxes in enumerate(truths) for kind, box in enumerate(boxes)]
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": n} for n in range(PICTURES)], "categories": [{"id": 0}, {"id": 1}]}
    coco.dataset["annotations"] = [label | {"id": n, "iscrowd": 0} for n, label in enumerate(labels, 1)]
    coco.createIndex()
    results = [entry(picture, row, row[5]) | {"score": row[4]} for picture in range(PICTURES) for row in found]
    judge = COCOeval(coco, coco.loadRes(results), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    return 100 * judge.stats[:2]


def compared(tmp_path, data, layout, found, **limits):
    models = detector(tmp_path / "float.onnx", layout, FOUND), detector(tmp_path / "other.onnx", layout, found)
    settings = {"options": calib.CompareOptions(layers="off"), "machine": ONE_THREAD, "reports": [tmp_path / "r.json"]}
    return calib.compare_files(*models, data, thresholds=calib.Thresholds(**limits), **settings)


@pytest.mark.parametrize("layout", ["queries", "anchors last", "anchors first", "best"])
def test_mean_average_precision_is_that_of_pycocotools(tmp_path, dataset, layout, capsys):
    data, truths = dataset
    shifted = FOUND + np.array([6, 0, 6, 0, 0, 0])

    report = compared(tmp_path, data, layout, shifted, max_drop=1)

    assert capsys.readouterr().out == ""
    strict, loose, lost, *_ = report.comparison.tasks[0].figures
    assert [strict.float_value, loose.float_value] == pytest.approx(by_pycocotools(truths, FOUND))
    assert [strict.value, loose.value] == pytest.approx(by_pycocotools(truths, shifted))
    assert lost.low < lost.value < lost.high
    assert lost.value == pytest.approx(strict.float_value - strict.value)
    assert ([check.kind for check in report.failures], report.warnings) == (["score drop", "box overlap"], ())


@pytest.mark.parametrize("layout", ["queries", "anchors last", "best"])
def test_order_counts_for_nothing_and_a_lost_box_is_shown(tmp_path, dataset, layout):
    assert compared(tmp_path, dataset[0], layout, FOUND[::-1]).passed

    report = compared(tmp_path, dataset[0], layout, FOUND * np.array([[1] * 6, [1, 1, 1, 1, 0.01, 1], [1] * 6]))

    example = report.comparison.tasks[0].examples[0]
    assert [check.kind for check in report.failures] == ["detections kept", "score shift", "weakest class"]
    assert (example.float_text, example.quantized_text) == (
        "cat 0.90, dog 0.80, cat 0.60",
        "cat 0.90, cat 0.60",
    )
    assert Image.open(io.BytesIO(base64.b64decode(example.float_picture))).size == (128, 64)
    assert json.loads((tmp_path / "r.json").read_text())["comparison"]["outputs"][0]["agreement"] is None


def test_a_class_that_the_model_lacks_names_its_file(tmp_path, dataset):
    dataset[0].write_text("train: images/train\nval: images/val\nnames: [cat, dog, owl]\n")
    (tmp_path / "labels/val/03.txt").write_text("2 0.5 0.5 0.2 0.2")
    model = detector(tmp_path / "m.onnx", "anchors last", FOUND, is_named=False)

    with pytest.raises(calib.InputError, match=r"03\.txt: it names class 2, but the model has only 2"):
        calib.compare_files(model, model, dataset[0])


def test_train_calibrates_and_val_gates(tmp_path, dataset):
    (tmp_path / "images/train/00.png").unlink()

    report = calib.run(
        detector(tmp_path / "m.onnx", "anchors last", FOUND), dataset[0], thresholds=calib.Thresholds(max_drop=1)
    )

    assert (report.passed, report.measured_on) == (True, "evaluation")
    assert (report.quantization.calibration_samples, report.comparison.samples) == (PICTURES - 1, PICTURES)


def test_an_ultralytics_export_is_scored_as_its_validator_does(tmp_path, dataset):
    """One anchor has the cat's box, and scores it higher as a dog. Only a second class for that box finds the cat."""
    data, _ = dataset
    for labels in (tmp_path / "labels/val").iterdir():
        labels.write_text("0 0.25 0.4375 0.375 0.75")
    model = onnx.load(path := detector(tmp_path / "yolo.onnx", "anchors last", np.array([[8, 4, 56, 52, 0.9, 1]])))
    values = next(tensor for tensor in model.graph.initializer if tensor.name == "y_values")
    table = onnx.numpy_helper.to_array(values).copy()
    table[0, 4, 0] = 0.5
    values.CopyFrom(onnx.numpy_helper.from_array(table, values.name))

    def precision(**metadata):
        onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog'}", **metadata})
        onnx.save(model, path)
        return calib.compare_files(path, path, data, machine=ONE_THREAD).comparison.tasks[0].figures[0].value

    # Its curve falls to zero at full recall, which costs the last half step of a hundred.
    assert (precision(), precision(author="Ultralytics")) == (0, pytest.approx(99.5))
