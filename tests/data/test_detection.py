import json

import numpy as np
import onnx
import pytest
from PIL import Image

from calib.data.open import split_source
from calib.errors import InputError

YAML = "train: images/train\nval: images/val\nnames:\n  0: sofa\n  1: no\n  2: Hot_dog\n"
COCO = {
    "images": [{"id": 7, "file_name": "a.png", "width": 40, "height": 20}, {"id": 8, "file_name": "b.png"}],
    "annotations": [{"image_id": 7, "category_id": 9, "bbox": [10, 5, 20, 10], "area": 150.5, "iscrowd": 1}],
    "categories": [{"id": 1, "name": "couch"}, {"id": 9, "name": "hot dog"}],
}


@pytest.fixture
def detector(model, put):
    """And pictures in which a white box covers the middle."""
    picture = Image.new("RGB", (40, 20))
    picture.paste((255, 255, 255), (10, 5, 30, 15))
    for name in ("train/c.png", "val/a.png", "val/b.png"):
        put(f"images/{name}", picture)
    put("labels/val/a.txt", "2 0.5 0.5 0.5 0.5\r\n\r\n0 0 0 0.5 0 0.25 1\r\n")
    path = model("float[1,3,80,80] x", "float[1,6,100] y")
    names = {"0": "N/A", "1": "hot dog", "2": "couch", "3": "cat"}
    path.with_name("config.json").write_text(json.dumps({"id2label": names}))
    return path


def test_data_yaml_divides_the_pictures_and_labels_them(detector, put, load):
    train, val = split_source(path := put("data.yaml", YAML))

    first, second = load(val, detector)

    assert [list(load(source, detector).names) for source in (train, path)] == [["images/train/c.png"]] * 2
    assert first.label.boxes.tolist() == [[10, 5, 30, 15], [0, 0, 20, 20]]
    assert (first.label.classes.tolist(), first.label.areas.tolist(), first.label.known) == ([1, 2], [200, 400], {1, 2})
    assert second.label.boxes.shape == (0, 4)
    assert first.feed["x"][0, 0, 0, 0] == pytest.approx(114 / 255)
    assert not load(train, detector).labelled


@pytest.mark.parametrize(
    "text",
    [
        "path: /another/machine\nval: images/val\nnc: 3",
        "path: images\ntrain: val\nval: val\nnames: [a, b, c]",
        "train: ../images/val\nval:\nnames: ['a', 'b', 'c']",
        "train: [list.txt]\nnames: {0: a, 1: b, 2: c}\ndownload: |\n  raise SystemExit",
    ],
)
def test_ways_to_name_one_set_of_pictures(text, detector, put, load):
    put("list.txt", "./images/val/a.png\n./images/val/b.png\n")
    detector.with_name("config.json").unlink()

    only, other = split_source(put("data.yaml", text))

    assert other is None and [sample.label.classes.tolist() for sample in load(only, detector)] == [[2, 0], []]


def test_an_ultralytics_export_names_its_classes_itself(detector, put, load):
    model = onnx.load(detector)
    model.metadata_props.add(key="names", value="{0: 'hot dog', 1: 'no', 2: \"cat's\", 3: 'couch'}")
    onnx.save(model, detector)

    assert load(split_source(put("data.yaml", YAML))[1], detector).read(0).label.classes.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 .5 .5 .1 .1", "the model has no class 'no'"),
        ("5 .5 .5 .1 .1", "lists no class 5"),
        ("0 20 10 4 4", "outside 0 to 1"),
        ("0 nan .5 .1 .1", "outside 0 to 1"),
        ("0 .5 .5 .1", "not a class with a box"),
        ("0 .5 .5 .1 .1 .9", "not a class with a box"),
        ("cat .5 .5 .1 .1", "other than numbers"),
    ],
)
def test_a_bad_label_is_named_before_any_work(line, message, detector, put, load):
    put("labels/val/b.txt", f"\n{line}")

    with pytest.raises(InputError, match=rf"b\.txt:2: .*{message}"):
        load(split_source(put("data.yaml", YAML))[1], detector)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not YAML"),
        ("- a", "expected 'object'"),
        ("nc: 1", "no pictures"),
        ("val: gone\nnc: 1", "does not exist"),
    ],
)
def test_a_bad_data_yaml(text, message, detector, put, load):
    with pytest.raises(InputError, match=rf"data\.yaml: .*{message}"):
        load(put("data.yaml", text), detector)


def test_coco_json(detector, put, folder, load):
    options = {"preprocess": "yolo", "labels": put("instances.json", json.dumps(COCO))}

    first, second = (sample.label for sample in load(folder / "images/val", detector, **options))
    detector.with_name("config.json").unlink()
    unnamed = load(folder / "images/val", detector, **options)

    assert (first.boxes.tolist(), first.crowd.tolist(), first.areas.tolist()) == ([[10, 5, 30, 15]], [True], [150.5])
    assert (first.classes.tolist(), first.known, len(second.boxes)) == ([1], {1, 2}, 0)
    assert unnamed.read(0).label.known == {0, 1} and "matched by number" in unnamed.warnings[0]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[0\]\.bbox\[2\]"),
        ("annotations", {"image_id": 3}, "no image has the id 3"),
        ("annotations", {"category_id": 3}, "lists no class 3"),
        ("images", {"width": 80}, "are for 80 by 20"),
        ("images", {"file_name": "other.png"}, r"a\.png: has no label"),
    ],
)
def test_coco_json_that_does_not_fit(key, change, message, detector, put, folder, load):
    labels = put("instances.json", json.dumps(COCO | {key: [COCO[key][0] | change, *COCO[key][1:]]}))

    with pytest.raises(InputError, match=message):
        load(folder / "images/val", detector, preprocess="yolo", labels=labels)


@pytest.mark.parametrize("way", ["letterbox", "stretch", "crop", "Perceiver"])
def test_a_picture_says_where_its_pixels_went(way, detector, model, put, folder, load):
    config = {"image_processor_type": "PerceiverImageProcessor", "size": 120, "crop_size": 100, "do_normalize": False}
    options = {"preprocess": "unit", "resize": way, "size": (120, 160)}
    if way == "Perceiver":
        options = {"preprocess": put("preprocessor_config.json", json.dumps(config))}

    sample = load(folder / "images/val/a.png", model("float[1,3,H,W] x, int64[N,H,W] pixel_mask"), **options).read(0)

    rows, columns = np.nonzero(sample.feed["x"][0, 0] > 0.5)
    expected = np.array([[10, 5], [30, 15]]) * sample.picture.scale + sample.picture.offset
    np.testing.assert_allclose([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]], expected, atol=1)
    assert sample.picture.size == (40, 20) and sample.feed["pixel_mask"].all()
    assert sample.feed["pixel_mask"].shape[1:] == sample.feed["x"].shape[2:] == sample.picture.fed[::-1]


def test_decomposed_accents_and_whole_numbers_with_a_point_are_read(detector, folder, put, load):
    detector.with_name("config.json").write_text(json.dumps({"id2label": {"0": "couch", "1": "caf\u00e9"}}))
    text = json.dumps(COCO).replace("hot dog", "cafe\u0301").replace('"iscrowd": 1', '"iscrowd": 1.0')

    objects = load(folder / "images/val", detector, preprocess="yolo", labels=put("coco.json", text)).read(0).label

    assert (objects.classes.tolist(), objects.crowd.tolist()) == ([1], [True])
