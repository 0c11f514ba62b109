"""How an image is resized and normalized: from a preset or a Hugging Face config, adjusted by the options."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from calib.data.options import PRESETS, RESIZE_MODES, DataOptions
from calib.data.source import decoding, read_text
from calib.errors import InputError, suggest

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class Recipe:
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Both in grey levels from 0 to 255, for red, green and blue."""
    bgr: bool = False
    resample: Resampling = Resampling.BILINEAR
    mode: str = "stretch"
    """How the image meets `frame`: stretched to it, covering it (crop) or inside it (letterbox)."""
    frame: Size | None = None
    """None leaves the image at its own size."""
    size: Size | None = None
    """The centre that is then cut out, or padded to."""
    longest_edge: int | None = None
    rounds_down: bool = False
    fill: int = 0

    def resized(self, height: int, width: int) -> Size:
        if self.frame is None or self.mode == "stretch":
            return self.frame or (height, width)
        # Ratios stay fractions, so that the side that meets the frame does so exactly.
        ratios = [(self.frame[0], height), (self.frame[1], width)]
        ratio = (max if self.mode == "crop" else min)(ratios, key=lambda ratio: ratio[0] / ratio[1])
        if self.longest_edge and max(height, width) * ratio[0] > self.longest_edge * ratio[1]:
            ratio = (self.longest_edge, max(height, width))
        whole = int if self.rounds_down and ratio in ratios else round
        return max(1, whole(height * ratio[0] / ratio[1])), max(1, whole(width * ratio[0] / ratio[1]))

    def sized(self, size: Size) -> "Recipe":
        """The same recipe for another size, with the same share of the border cropped away."""
        if size == self.size:
            return self
        margin = self.frame[0] / self.size[0] if self.frame and self.size else 1
        return replace(self, frame=(int(size[0] * margin), int(size[1] * margin)), size=size, longest_edge=None)


def _levels(values: Any, scale: float = 255) -> tuple[float, ...]:
    return tuple(scale * float(value) for value in (values if isinstance(values, list | tuple) else [values]))


_PRESETS = {
    "imagenet": Recipe(
        _levels((0.485, 0.456, 0.406)),
        _levels((0.229, 0.224, 0.225)),
        resample=Resampling.BICUBIC,
        mode="crop",
        frame=(256, 256),
        size=(224, 224),
    ),
    "yolo": Recipe(std=(255,), mode="letterbox", frame=(640, 640), size=(640, 640), fill=114),
    "unit": Recipe(std=(255,)),
    "symmetric": Recipe((127.5,), (127.5,)),
    "raw": Recipe(),
}
_CHOICES = (
    "Pass --preprocess imagenet (ImageNet's mean and deviation), yolo (0 to 1, letterboxed), unit (0 to 1), "
    "symmetric (-1 to 1), raw (0 to 255) or the path of a preprocessor_config.json; or pass --mean and --std."
)
# Processors that read a single number as the shortest edge. The rest read it as a square.
_SHORTEST_EDGE = ("bit", "clip", "detr", "mobilenet", "mobilevit", "yolos", "maskformer", "mask2former")
_UNSUPPORTED = (
    "size_divisor",
    "pad_size",
    "min_pixels",
    "rescale_offset",
    "include_top",
    "keep_aspect_ratio",
    "do_image_splitting",
    "do_thumbnail",
    "image_grid_pinpoints",
)


def choose_recipe(options: DataOptions, subject: object, *, takes_bytes: bool) -> Recipe:
    """`takes_bytes` is for a model with a uint8 input, which normalizes the pixels itself."""
    name = options.preprocess
    if name is None and not takes_bytes and not (options.mean and options.std):
        raise InputError(subject, "holds images, and only you know how the model wants them normalized", _CHOICES)
    if name is None or str(name) in _PRESETS:
        recipe = _PRESETS[str(name or "raw")]
    elif Path(name).exists():
        recipe = _from_config(Path(name) / "preprocessor_config.json" if Path(name).is_dir() else Path(name))
    else:
        raise InputError("--preprocess", f"{str(name)!r} is not a preset or a file", suggest(str(name), PRESETS))

    if options.resize and options.resize != recipe.mode:
        if options.resize not in RESIZE_MODES:
            raise InputError("--resize", f"{options.resize!r} is unknown", suggest(options.resize, RESIZE_MODES))
        fill = 114 if options.resize == "letterbox" else 0
        size = recipe.size or recipe.frame
        recipe = replace(recipe, mode=options.resize, frame=size, size=size, longest_edge=None, fill=fill)
    recipe = replace(recipe, bgr=recipe.bgr or options.bgr)
    if takes_bytes:
        if options.mean or options.std:
            raise InputError("--mean, --std", "the model takes plain uint8 pixels", "Leave these flags out.")
        return replace(recipe, mean=(0.0,), std=(1.0,))
    return _with_statistics(recipe, options)


def _with_statistics(recipe: Recipe, options: DataOptions) -> Recipe:
    if options.std and min(options.std) <= 0:
        raise InputError("--std", "must be above zero", "Give the deviation that the model was trained with.")
    in_levels = max((*(options.mean or ()), *(options.std or ()), 0)) > 1
    if in_levels and not (options.mean and options.std):
        raise InputError("--mean, --std", "values above 1 are grey levels, and then both are needed", "Give both.")
    scale = 1 if in_levels else 255
    return replace(
        recipe,
        mean=_levels(options.mean, scale) if options.mean else recipe.mean,
        std=_levels(options.std, scale) if options.std else recipe.std,
    )


def _from_config(path: Path) -> Recipe:
    with decoding(path, "a preprocessor_config.json"):
        config = {key: value for key, value in json.loads(read_text(path)).items() if value is not None}
        family = str(config.get("image_processor_type", config.get("feature_extractor_type", ""))).lower()
        unsupported = next((key for key in _UNSUPPORTED if config.get(key)), "levit" if "levit" in family else None)
        if unsupported:
            cause = f"calib does not reproduce this processor's {unsupported} step"
            raise InputError(path, cause, "Call the processor itself in a --loader function.")
        if "size" not in config and config.get("do_resize", True):
            raise InputError(path, "has no image size", "Give the model's preprocessor_config.json.")
        scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        recipe = Recipe(std=(scale,))
        if config.get("do_normalize", "mobilevit" not in family):
            if "image_mean" not in config or "image_std" not in config:
                raise InputError(path, "has no image_mean and image_std", "Add them, or set do_normalize to false.")
            recipe = Recipe(_levels(config["image_mean"], scale), _levels(config["image_std"], scale))
        usable = min(recipe.std) > 0 and math.isfinite(sum(recipe.mean + recipe.std))
        if not usable or {len(recipe.mean), len(recipe.std)} - {1, 3}:
            raise InputError(
                path, "image_mean or image_std is not usable", "Give 1 or 3 values, with image_std above 0."
            )
        bicubic = any(name in family for name in ("convnext", "clip", "deit", "beit", "siglip"))
        recipe = replace(
            recipe,
            bgr=bool(config.get("do_flip_channel_order")),
            resample=Resampling(config.get("resample", Resampling.BICUBIC if bicubic else Resampling.BILINEAR)),
            rounds_down=True,
        )
        if config.get("do_resize", True):
            recipe = _config_resize(recipe, config, family)
        if config.get("do_center_crop") and "crop_size" in config:
            recipe = replace(recipe, size=_pair(config["crop_size"]))
        return recipe


def _config_resize(recipe: Recipe, config: dict[str, Any], family: str) -> Recipe:
    size = config["size"]
    cropped = "crop_pct" in config or "convnext" in family
    if isinstance(size, int) and (cropped or any(name in family for name in _SHORTEST_EDGE)):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or "shortest_edge" not in size:
        return replace(recipe, frame=_pair(size), size=_pair(size))
    edge = _pair(size["shortest_edge"])
    if not cropped:
        return replace(recipe, mode="crop", frame=edge, longest_edge=size.get("longest_edge"))
    if "convnext" in family and edge[0] >= 384:  # at this size its processor stops cropping
        return replace(recipe, frame=edge, size=edge)
    return replace(recipe, mode="crop", frame=_pair(int(edge[0] / config.get("crop_pct", 0.875))), size=edge)


def _pair(size: Any) -> Size:
    height, width = (
        (size["height"], size["width"]) if isinstance(size, dict) else size if isinstance(size, list) else [size] * 2
    )
    if min(int(height), int(width)) < 1:
        raise ValueError(f"{size} is not a size")
    return int(height), int(width)
