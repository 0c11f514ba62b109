"""Samples from image files."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from calib.data.listing import Listing
from calib.data.options import PRESETS
from calib.data.recipe import Recipe, Size, choose_recipe
from calib.data.signature import TensorSpec, image_layout
from calib.data.source import Request, Source, decoding
from calib.errors import InputError

MAX_PIXELS = 150_000_000

# Pillow would print about odd EXIF data, and about sizes that MAX_PIXELS deals with.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)$")


def read_images(listing: Listing, request: Request) -> Source:
    spec = request.only_input(listing.folder, "images")
    layout = image_layout(spec)
    if layout is None:
        cause = f"holds images, but the model takes {spec}, which is not an image with 1 or 3 channels"
        raise InputError(listing.folder, cause, "Prepare the samples in a --loader function.")
    recipe = choose_recipe(request.options, listing.folder, takes_bytes=spec.dtype == np.uint8)
    recipe = _fit_model(recipe, layout.height, layout.width, spec, request)
    if layout.channels == 1 and (len(set(recipe.mean)) > 1 or len(set(recipe.std)) > 1):
        cause = f"the model takes grey images, {spec}, but the normalization is for three colours"
        raise InputError("--preprocess", cause, "Give one --mean and one --std, or choose unit or symmetric.")
    # A pixel has 256 values, so normalizing is a look-up.
    levels = np.arange(256)[:, None] - np.resize(recipe.mean, layout.channels)
    lookup = np.ascontiguousarray((levels / np.resize(recipe.std, layout.channels)).T, np.float32)
    order = range(layout.channels)[:: -1 if recipe.bgr else 1]

    def read(index: int) -> dict[str, NDArray[Any]]:
        path = listing.folder / listing.files[index]
        image = _decode(path, "RGB" if layout.channels == 3 else "L", request)
        planes = _resize(image, _for_image(recipe, image, layout.height, layout.width), path).split()
        pixels = np.stack(
            [lookup[c].take(np.asarray(planes[c])) for c in order], axis=-1 if layout.channels_last else 0
        )
        return {spec.name: pixels[None] if spec.shape is None else pixels}

    return Source(listing.folder, listing.files, read)


def _fit_model(recipe: Recipe, height: int | None, width: int | None, spec: TensorSpec, request: Request) -> Recipe:
    size, name = request.options.size, request.options.preprocess
    if size is not None:
        if (height or size[0], width or size[1]) != size:
            raise InputError("--size", f"{size[0]}x{size[1]} (height x width) does not fit {spec}", "Leave it out.")
        return recipe.sized(size)
    if height and width:
        if name is not None and str(name) not in PRESETS and recipe.size not in (None, (height, width)):
            fix = f"Use this model's own file, or pass --size {height}x{width}."
            raise InputError(name, f"makes images of {recipe.size}, but the model takes {spec}", fix)
        return recipe.sized((height, width))
    return replace(recipe, frame=None, size=None) if height or width else recipe


def _for_image(recipe: Recipe, image: Image.Image, height: int | None, width: int | None) -> Recipe:
    """Where the model fixes only one side, as text recognizers do, the other follows the image's proportions."""
    if recipe.size is not None or not (height or width):
        return recipe
    ratio = height / image.height if height else (width or 0) / image.width
    return recipe.sized((max(1, round(image.height * ratio)), max(1, round(image.width * ratio))))


def _decode(path: Path, mode: str, request: Request) -> Image.Image:
    with decoding(path, "an image"):
        try:
            image = Image.open(path, formats=("JPEG", "PNG", "WEBP", "BMP", "TIFF"))
        except Image.DecompressionBombError as error:
            raise _too_large(path) from error
        with image:
            _check_pixels(image.size, path)
            if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's MPO adds only previews
                request.warn(f"{path} has several pages or frames, and only the first is used.")
            ImageOps.exif_transpose(image, in_place=True)
            return _eight_bit(image, path, request).convert(mode)


def _eight_bit(image: Image.Image, path: Path, request: Request) -> Image.Image:
    """Pillow's own conversion clips deeper images at 255 instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        cause = "has 32-bit pixels, whose range is not known"
        raise InputError(path, cause, "Save it with 8 or 16 bits, or as a .npy array.")
    if 0 < values.max() < 4096:
        request.warn("Some 16-bit images use 12 bits or fewer, and come out nearly black. Scale them to 0..65535.")
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


def _resize(image: Image.Image, recipe: Recipe, path: Path) -> Image.Image:
    height, width = recipe.resized(image.height, image.width)
    _check_pixels((height, width), path)
    image = image.resize((width, height), recipe.resample)
    if recipe.size is None or recipe.size == (height, width):
        return image
    _check_pixels(recipe.size, path)
    canvas = Image.new(image.mode, recipe.size[::-1], (recipe.fill,) * len(image.getbands()))
    canvas.paste(image, (int((canvas.width - width) / 2), int((canvas.height - height) / 2)))
    return canvas


def _check_pixels(size: Size, path: Path) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> InputError:
    cause = f"has more than the limit of {MAX_PIXELS:,} pixels, before or after resizing"
    return InputError(path, cause, "Shrink or crop it, or pass --skip-bad.")
