import json

import numpy as np
import pytest
from PIL import Image

from calib.data.files import images
from calib.errors import InputError

RGB = "float[1,3,8,8] x"


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)


@pytest.fixture
def tensor(model, folder, load):
    return lambda inputs=RGB, **options: load(folder, model(inputs), **options).read(0).feed["x"][0]


@pytest.mark.parametrize("suffix", ["png", "BMP", "tiff", "webp"])
def test_lossless_formats_in_either_layout(suffix, pixels, folder, tensor):
    Image.fromarray(pixels).save(folder / f"a b é.{suffix}", lossless=True)

    np.testing.assert_array_equal(tensor(preprocess="raw"), pixels.transpose(2, 0, 1))
    np.testing.assert_array_equal(tensor("uint8[N,8,8,3] x"), pixels, strict=True)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "I;16"])
def test_pixel_modes_give_the_same_grey(mode, pixels, put, tensor):
    grey = pixels[..., 0]
    put(
        "a.png",
        Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode),
    )

    np.testing.assert_array_equal(tensor(preprocess="raw"), [grey] * 3)
    np.testing.assert_array_equal(tensor("float[N,8,8] x", preprocess="raw"), grey)


def test_exif_rotation_is_applied(folder, tensor):
    stored = Image.new("L", (16, 8))
    stored.paste(255, (0, 0, 8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left is the picture's top
    stored.save(folder / "a.JPG", exif=exif)

    upright = tensor("float[1,1,H,W] x", preprocess="unit")[0]

    np.testing.assert_allclose(upright, np.repeat([1, 0], 64).reshape(16, 8), atol=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preprocess": "unit"}, [1, 0.2, 0]),
        ({"preprocess": "unit", "bgr": True}, [0, 0.2, 1]),
        ({"preprocess": "symmetric"}, [1, -0.6, -1]),
        ({"preprocess": "imagenet"}, [0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225]),
        ({"mean": (0.5, 0.2, 0), "std": (0.5,)}, [1, 0, 0]),
        ({"mean": (55, 1, 10), "std": (1,), "bgr": True}, [-10, 50, 200]),
    ],
)
def test_normalization(options, expected, put, tensor):
    put("a.png", Image.new("RGB", (20, 12), (255, 51, 0)))

    np.testing.assert_allclose(tensor(**options)[:, 3, 3], expected, atol=1e-6)


def test_resize_modes(put, tensor):
    wide = Image.new("L", (24, 8))
    wide.paste(255, (8, 0, 16, 8))
    put("a.png", wide)

    assert (tensor(preprocess="raw", resize="crop") == 255).all()
    assert (tensor(preprocess="raw")[0, 0] > 127).tolist() == [False] * 3 + [True] * 2 + [False] * 3
    boxed = tensor("float[1,3,H,W] x", preprocess="yolo", size=(24, 24))[0, :, 12] * 255
    np.testing.assert_allclose(boxed, [114] * 8 + [255] * 8 + [114] * 8, atol=1e-4)
    assert tensor("float[1,3,4,W] x", preprocess="unit").shape == (3, 4, 12)


@pytest.mark.parametrize(
    ("config", "resized", "box", "resample"),
    [
        ({"size": 8}, (8, 8), (0, 0, 8, 8), Image.Resampling.BILINEAR),
        ({"size": 8, "crop_pct": 0.75, "resample": 3}, (17, 10), (4, 1, 12, 9), Image.Resampling.BICUBIC),
        (
            {"size": {"shortest_edge": 9}, "do_center_crop": True, "crop_size": {"height": 8, "width": 8}},
            (15, 9),
            (3, 0, 11, 8),
            Image.Resampling.BILINEAR,
        ),
    ],
    ids=["vit", "convnext", "clip"],
)
def test_hugging_face_configs(config, resized, box, resample, put, tensor, rng):
    image = Image.fromarray(rng.integers(0, 256, (30, 53, 3), dtype=np.uint8))
    put("a.png", image)
    path = put("preprocessor_config.json", json.dumps(config | {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))

    expected = (np.asarray(image.resize(resized, resample).crop(box)) / 255 - 0.5) / 0.25

    np.testing.assert_allclose(tensor(preprocess=path), expected.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (RGB, {}, "imagenet.*yolo.*unit.*symmetric"),
        (RGB, {"preprocess": "imagnet"}, "Did you mean 'imagenet'"),
        (RGB, {"preprocess": "unit", "size": (9, 9)}, "does not fit"),
        (RGB, {"preprocess": "unit", "std": (0,)}, "above zero"),
        (RGB, {"preprocess": "unit", "std": (1e-45,)}, "infinite"),
        (RGB, {"preprocess": "imagenet", "mean": (123,)}, "both are needed"),
        ("float[1,1,8,8] x", {"preprocess": "imagenet"}, "grey images"),
        ("float[1,16] x", {"preprocess": "unit"}, "not an image"),
    ],
)
def test_nothing_is_guessed(inputs, options, message, pixels, put, tensor):
    put("a.png", Image.fromarray(pixels))

    with pytest.raises(InputError, match=message):
        tensor(inputs, **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"size": 8}, "no image_mean"),
        ({"size": 8, "do_normalize": False, "size_divisor": 32}, "size_divisor"),
        ({"size": 8, "do_normalize": False, "do_pad": True}, "do_pad step"),
        ({"size": 8, "do_normalize": False, "do_something_new": True}, "do_something_new step"),
        ({"size": 8, "do_normalize": False, "ensure_multiple_of": 14}, "ensure_multiple_of step"),
        ({"size": 8, "image_processor_type": "Owlv2ImageProcessor"}, "steps of Owlv2ImageProcessor"),
        ({"size": 8, "do_normalize": False, "image_processor_type": "EfficientNetImageProcessor"}, "include_top"),
        ({"size": 16, "do_normalize": False}, "pass --size 8x8"),
        ({"architectures": []}, "no image size"),
    ],
)
def test_configs_that_cannot_be_followed(config, message, pixels, put, tensor):
    put("a.png", Image.fromarray(pixels))

    with pytest.raises(InputError, match=message):
        tensor(preprocess=put("config.json", json.dumps(config)))


@pytest.mark.parametrize(
    ("processor", "config", "expected"),
    [
        ("Perceiver", {"size": 8, "crop_size": 16}, lambda image: image.crop((19, 7, 34, 22)).resize((8, 8), 3)),
        ("Yolos", {"size": {"shortest_edge": 40, "longest_edge": 80}}, lambda image: image.resize((64, 32), 2)),
        ("Levit", {"size": 14, "crop_size": 14}, lambda image: image.resize((28, 16), 3).crop((7, 1, 21, 15))),
        (
            "MobileViT",
            {"size": 9, "crop_size": 8, "do_normalize": True},
            lambda image: np.asarray(image.resize((15, 9), 3).crop((3, 0, 11, 8)))[..., ::-1],
        ),
    ],
)
def test_steps_that_only_the_processors_name_implies(processor, config, expected, put, tensor, rng):
    image = Image.fromarray(rng.integers(0, 256, (30, 53, 3), dtype=np.uint8))
    put("a.png", image)
    config = {"image_processor_type": f"{processor}ImageProcessor", "do_normalize": False, "do_rescale": False} | config

    found = tensor("float[1,3,H,W] x", preprocess=put("preprocessor_config.json", json.dumps(config)))

    np.testing.assert_array_equal(found, np.asarray(expected(image)).transpose(2, 0, 1))


def test_damaged_and_oversized_images(pixels, put, tensor, monkeypatch):
    path = put("a.png", Image.fromarray(pixels))
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"a\.png: has more than the limit of 63 pixels"),
    ):
        patch.setattr(images, "MAX_PIXELS", 63)
        tensor(preprocess="unit")

    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(InputError, match=r"a\.png: is damaged"):
        tensor(preprocess="unit")
