"""Picture files, in whatever format Pillow finds in them."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from calib.data.source import ReadRequest, decoding
from calib.errors import InputError

MAX_PIXELS = 150_000_000
# Pillow hands EPS, which is a program, to Ghostscript. It knows the others' headers, and cannot decode them.
_LEFT_OUT = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _LEFT_OUT)


def is_image(path: Path) -> bool:
    try:
        with decoding(path, "an image"), Image.open(path, formats=_formats()):
            return True
    except InputError:
        return False


def open_image(path: Path, mode: str, request: ReadRequest) -> Image.Image:
    with decoding(path, "an image"):
        try:
            image = Image.open(path, formats=_formats())
        except Image.DecompressionBombError as error:
            raise _too_large(path) from error
        with image:
            check_pixels(image.size, path)
            if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's MPO adds only previews
                request.warn(f"{path} has several pages or frames, and only the first is used.")
            ImageOps.exif_transpose(image, in_place=True)
            return _eight_bit(image, path, request).convert(mode)


def _eight_bit(image: Image.Image, path: Path, request: ReadRequest) -> Image.Image:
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


def check_pixels(size: tuple[int, int], path: Path) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> InputError:
    cause = f"has more than the limit of {MAX_PIXELS:,} pixels, before or after resizing"
    return InputError(path, cause, "Shrink or crop it, or pass --skip-bad.")
