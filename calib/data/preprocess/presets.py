"""Choosing a recipe: a preset or a Hugging Face config, adjusted by the options."""

from dataclasses import replace
from pathlib import Path

from PIL.Image import Resampling

from calib.data.options import PRESETS, RESIZE_MODES, DataOptions
from calib.data.preprocess import yolo
from calib.data.preprocess.config_file import config_file
from calib.data.preprocess.image_config import from_config
from calib.data.preprocess.recipe import PixelRecipe, levels
from calib.data.source import ReadRequest
from calib.errors import InputError, suggest

_PRESETS = {
    "imagenet": PixelRecipe(
        levels((0.485, 0.456, 0.406)),
        levels((0.229, 0.224, 0.225)),
        resample=Resampling.BICUBIC,
        mode="crop",
        frame=(256, 256),
        size=(224, 224),
    ),
    "yolo": yolo.LETTERBOX,
    "unit": PixelRecipe(std=(255,)),
    "symmetric": PixelRecipe((127.5,), (127.5,)),
    "raw": PixelRecipe(),
}
_CHOICES = (
    "Pass --preprocess imagenet (ImageNet's mean and deviation), yolo (0 to 1, letterboxed), unit (0 to 1), "
    "symmetric (-1 to 1), raw (0 to 255) or the path of a preprocessor_config.json; or pass --mean and --std."
)


def choose_recipe(request: ReadRequest, subject: object, *, takes_bytes: bool) -> PixelRecipe:
    """`takes_bytes` is for a model with a uint8 input, which normalizes the pixels itself."""
    options, name = request.options, request.options.preprocess
    if name is None and not takes_bytes and not (options.mean and options.std):
        raise InputError(subject, "holds images, and only you know how the model wants them normalized", _CHOICES)
    if str(name) == "yolo":
        recipe = yolo.recipe_for(request)
    elif name is None or str(name) in _PRESETS:
        recipe = _PRESETS[str(name or "raw")]
    elif Path(name).exists():
        recipe = from_config(config_file(Path(name)))
    else:
        raise InputError("--preprocess", f"{str(name)!r} is not a preset or a file", suggest(str(name), PRESETS))

    if options.resize and options.resize != recipe.mode:
        if options.resize not in RESIZE_MODES:
            raise InputError("--resize", f"{options.resize!r} is unknown", suggest(options.resize, RESIZE_MODES))
        fill = 114 if options.resize == "letterbox" else 0
        size = recipe.size or recipe.frame
        recipe = replace(recipe, mode=options.resize, frame=size, size=size, longest_edge=None, multiple=1, fill=fill)
    recipe = replace(recipe, bgr=recipe.bgr or options.bgr)
    if takes_bytes:
        if options.mean or options.std:
            raise InputError("--mean, --std", "the model takes plain uint8 pixels", "Leave these flags out.")
        return replace(recipe, mean=(0.0,), std=(1.0,))
    return _with_statistics(recipe, options)


def _with_statistics(recipe: PixelRecipe, options: DataOptions) -> PixelRecipe:
    if options.std and min(options.std) <= 0:
        raise InputError("--std", "must be above zero", "Give the deviation that the model was trained with.")
    in_levels = max((*(options.mean or ()), *(options.std or ()), 0)) > 1
    if in_levels and not (options.mean and options.std):
        raise InputError("--mean, --std", "values above 1 are grey levels, and then both are needed", "Give both.")
    scale = 1 if in_levels else 255
    return replace(
        recipe,
        mean=levels(options.mean, scale) if options.mean else recipe.mean,
        std=levels(options.std, scale) if options.std else recipe.std,
    )
