"""Pictures as Ultralytics prepares them, by the metadata that its exporter writes into a model."""

import ast
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from calib.data.preprocess.recipe import PixelRecipe, Size
from calib.data.signature import is_from_ultralytics
from calib.data.source import ReadRequest, decoding

LETTERBOX = PixelRecipe(std=(255,), resample=None, mode="letterbox", frame=(640, 640), size=(640, 640), fill=114)
_CLASSIFY = PixelRecipe(std=(255,), mode="crop", frame=(224, 224), size=(224, 224), rounds_down=True)
# OpenCV weighs 8-bit pixels in fixed point, with this many steps.
_STEPS = 2**11


def recipe_for(request: ReadRequest) -> PixelRecipe:
    metadata = request.metadata if is_from_ultralytics(request.metadata) else {}
    if metadata.get("task") == "classify":
        return _CLASSIFY
    # Older exports do not name their head, but their description starts with the model's name.
    kind = metadata.get("head") or metadata.get("description", "").partition(" trained on")[0]
    if metadata.get("task") == "depth" or re.search("rt-?detr", kind, re.IGNORECASE):
        return replace(LETTERBOX, mode="stretch")
    return replace(LETTERBOX, rounds_up=request.validates)


def exported_size(request: ReadRequest) -> Size | None:
    if not is_from_ultralytics(request.metadata) or "imgsz" not in request.metadata:
        return None
    with decoding(request.model, "a model whose `imgsz` metadata is a height and a width"):
        stated = ast.literal_eval(request.metadata["imgsz"])
        height, width = map(int, np.broadcast_to(stated, 2))
        if min(height, width) < 1:
            raise ValueError(stated)
    return height, width


def resize_unsmoothed(image: Image.Image, size: Size) -> Image.Image:
    """The pixels of OpenCV's INTER_LINEAR: each mixes its four nearest, however far the picture shrinks.

    Pillow averages all the pixels that one covers, so its pictures are softer than those that the model is served.
    """
    if size == (image.height, image.width):
        return image
    pixels = np.asarray(image).reshape(image.height, image.width, -1)
    columns, across = _neighbours(image.width, size[1])
    rows, down = _neighbours(image.height, size[0])
    mixed = np.full((*size, pixels.shape[2]), 2, np.int32)
    for row, weight in zip(rows, down, strict=True):
        lines = pixels[row]
        line = lines[:, columns[0]] * across[0, :, None] + lines[:, columns[1]] * across[1, :, None]
        mixed += ((line >> 4) * weight[:, None, None]) >> 16
    return Image.fromarray((mixed >> 2).astype(np.uint8).squeeze(2 if pixels.shape[2] == 1 else ()))


def _neighbours(old: int, new: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """For each new pixel along an axis, the two old ones around its centre, and their weights."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = centres - before
    places = np.stack([before, before + 1]).astype(np.int64).clip(0, old - 1)
    return places, np.rint(np.stack([1 - share, share]) * _STEPS).astype(np.int32)
