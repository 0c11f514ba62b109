"""From a picture to the input of a model."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calib.data.dataset import Picture
from calib.data.files.images import check_pixels, open_image
from calib.data.options import PRESETS
from calib.data.preprocess import yolo
from calib.data.preprocess.config_file import config_in
from calib.data.preprocess.presets import choose_recipe
from calib.data.preprocess.recipe import PixelRecipe, Size
from calib.data.signature import PIXEL_MASK, TensorSpec, image_layout, is_from_ultralytics
from calib.data.source import PICTURE, ReadRequest
from calib.errors import InputError


def image_encoder(subject: object, request: ReadRequest) -> Callable[[Path], dict[str, Any]]:
    mask = request.find_input(PIXEL_MASK)
    spec = request.only_input(subject, "images", besides=mask)
    layout = image_layout(spec)
    if layout is None:
        cause = f"holds images, but the model takes {spec}, which is not an image with 1 or 3 channels"
        raise InputError(subject, cause, "Prepare the samples in a --loader function.")
    if request.options.preprocess is None and not (request.options.mean and request.options.std):
        request = replace(request, options=replace(request.options, preprocess=_own_recipe(request, spec)))
    recipe = choose_recipe(request, subject, takes_bytes=spec.dtype == np.uint8)
    recipe = _fit_model(recipe, layout.height, layout.width, spec, request)
    if layout.channels == 1 and (len(set(recipe.mean)) > 1 or len(set(recipe.std)) > 1):
        cause = f"the model takes grey images, {spec}, but the normalization is for three colours"
        raise InputError("--preprocess", cause, "Give one --mean and one --std, or choose unit or symmetric.")
    # A pixel has 256 values, so normalizing is a look-up.
    levels = np.arange(256)[:, None] - np.resize(recipe.mean, layout.channels)
    with np.errstate(over="ignore"):
        lookup = np.ascontiguousarray((levels / np.resize(recipe.std, layout.channels)).T, np.float32)
    if not np.isfinite(lookup).all():
        raise InputError("--preprocess", "its mean and deviation make pixels infinite", "Give those of the model.")
    order = range(layout.channels)[:: -1 if recipe.bgr else 1]

    def encode(path: Path) -> dict[str, Any]:
        image = open_image(path, "RGB" if layout.channels == 3 else "L", request)
        image, picture = _resize(image, _for_image(recipe, image, layout.height, layout.width), path)
        planes = image.split()
        pixels = np.stack(
            [lookup[c].take(np.asarray(planes[c])) for c in order], axis=-1 if layout.channels_last else 0
        )
        arrays = {spec.name: pixels[None] if spec.shape is None else pixels, PICTURE: picture}
        if mask:  # no pixel is a batch's padding. Some exports fix the mask at a size of its own
            arrays[mask.name] = np.ones((1, mask.fixed(-2) or image.height, mask.fixed(-1) or image.width), mask.dtype)
        return arrays

    return encode


def _own_recipe(request: ReadRequest, spec: TensorSpec) -> str | Path | None:
    if is_from_ultralytics(request.metadata):
        return "yolo"
    config = None if spec.dtype == np.uint8 else request.found(config_in, "pictures")
    return config or ("yolo" if request.validates else None)


def _fit_model(
    recipe: PixelRecipe, height: int | None, width: int | None, spec: TensorSpec, request: ReadRequest
) -> PixelRecipe:
    size, name = request.options.size, request.options.preprocess
    if size is not None:
        if (height or size[0], width or size[1]) != size:
            raise InputError("--size", f"{size[0]}x{size[1]} (height x width) does not fit {spec}", "Leave it out.")
        return recipe.sized(size)
    if height and width:
        if name is not None and str(name) not in PRESETS and recipe.size not in (None, (height, width)):
            fix = f"Use this model's own file, or pass --size {height}x{width}."
            raise InputError(name, f"makes images of {recipe.size}, but the model takes {spec}", fix)
        if name is not None and str(name) not in PRESETS and recipe.size is None:
            request.warn(
                f"{name} lets the size follow each image, but the model takes {spec}, so images are fitted to that."
            )
        return recipe.sized((height, width))
    if (name is None or str(name) in PRESETS) and (exported := yolo.exported_size(request)):
        return recipe.sized((height or exported[0], width or exported[1]))
    return replace(recipe, frame=None, size=None) if height or width else recipe


def _for_image(recipe: PixelRecipe, image: Image.Image, height: int | None, width: int | None) -> PixelRecipe:
    """Where the model fixes only one side, as text recognizers do, the other follows the image's proportions."""
    if recipe.size is not None or not (height or width):
        return recipe
    ratio = height / image.height if height else (width or 0) / image.width
    return recipe.sized((max(1, round(image.height * ratio)), max(1, round(image.width * ratio))))


def _resize(image: Image.Image, recipe: PixelRecipe, path: Path) -> tuple[Image.Image, Picture]:
    original, before, after = image.size, (0, 0), (0, 0)
    if recipe.trim:
        height, width = (max(1, int(share * min(image.size))) for share in recipe.trim)
        image, before = _centre(image, (height, width), recipe, path)
    height, width = recipe.resized(image.height, image.width)
    check_pixels((height, width), path)
    scale = width / image.width, height / image.height
    if recipe.resample is None:
        image = yolo.resize_unsmoothed(image, (height, width))
    else:
        image = image.resize((width, height), recipe.resample)
    if recipe.size and recipe.size != (height, width):
        image, after = _centre(image, recipe.size, recipe, path)
    offset = before[0] * scale[0] + after[0], before[1] * scale[1] + after[1]
    return image, Picture(path, original, image.size, scale, offset)


def _centre(image: Image.Image, size: Size, recipe: PixelRecipe, path: Path) -> tuple[Image.Image, tuple[int, int]]:
    """Cut out, or pad to. Also gives the x and y at which the old corner then lies."""
    check_pixels(size, path)
    canvas = Image.new(image.mode, size[::-1], (recipe.fill,) * len(image.getbands()))
    whole = math.ceil if recipe.rounds_down else int
    corner = whole((canvas.width - image.width) / 2), whole((canvas.height - image.height) / 2)
    canvas.paste(image, corner)
    return canvas, corner
