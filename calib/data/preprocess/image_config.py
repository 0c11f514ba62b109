"""Following a Hugging Face preprocessor_config.json.

The file holds only part of the recipe. The rest is in the code of the processor that it names, so calib follows the
processors that it knows and refuses the others.
"""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from calib.data.preprocess.config_file import IMAGES, read_settings
from calib.data.preprocess.recipe import PixelRecipe, Size, levels
from calib.data.source import decoding
from calib.errors import InputError

_BY_HAND = "Call the processor itself in a --loader function."


@dataclass(frozen=True)
class _Processor:
    resample: Resampling = Resampling.BILINEAR
    by_edge: bool = False
    """Whether a single number is the shortest edge, and not a square."""
    crop: int | None = None
    """The centre that it cuts out unless told otherwise."""
    defaults: dict[str, Any] = field(default_factory=dict)
    crop_pct: float | None = None
    """The share of the resized edge that is kept, for a processor that works from that."""
    stretches_from: float = math.inf
    """The size from which it no longer crops."""
    multiple: int = 1
    crops_first: bool = False
    ignores: tuple[str, ...] = ("do_flip_channel_order",)
    """Steps that it lacks, whatever the file says."""
    pads_batches: bool = False
    """Whether do_pad only evens out a batch, which leaves a single image alone."""


_BICUBIC = _Processor(Resampling.BICUBIC)
_CLIP = replace(_BICUBIC, by_edge=True, crop=224)
_UNCROPPED = _Processor(ignores=("do_flip_channel_order", "do_center_crop"))
_DETR = replace(_UNCROPPED, by_edge=True, defaults={"max_size": 1333}, pads_batches=True)
_PROCESSORS = {
    **dict.fromkeys(("vit", "dinov3vit"), _Processor()),
    **dict.fromkeys(("segformer", "layoutlmv3"), _UNCROPPED),
    **dict.fromkeys(("beit", "blip", "owlvit", "pvt"), _BICUBIC),
    **dict.fromkeys(("bit", "chineseclip", "clip", "llava"), _CLIP),
    **dict.fromkeys(("detr", "conditionaldetr", "deformabledetr", "groundingdino"), _DETR),
    **dict.fromkeys(("mobilenetv1", "mobilenetv2"), _Processor(by_edge=True, crop=224)),
    **dict.fromkeys(("deit", "flava"), replace(_BICUBIC, crop=224)),
    "convnext": replace(_BICUBIC, by_edge=True, crop_pct=0.875, stretches_from=384),
    "dpt": replace(_UNCROPPED, resample=Resampling.BICUBIC),
    "efficientnet": replace(_BICUBIC, defaults={"include_top": True}),
    "levit": replace(_CLIP, crop_pct=0.875, ignores=("do_flip_channel_order", "crop_pct")),
    "mobilevit": replace(_CLIP, crop=256, defaults={"do_flip_channel_order": True}, ignores=("do_normalize",)),
    "perceiver": replace(_BICUBIC, crop=256, crops_first=True),
    "poolformer": replace(_CLIP, crop_pct=0.9),
    "rtdetr": replace(_DETR, defaults={"do_normalize": False}),
    "siglip": replace(_BICUBIC, by_edge=True),
    "yolos": replace(_DETR, multiple=16),
}
_FOLLOWED = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_convert_rgb"}
_OF_LABELS = {"do_reduce_labels", "do_convert_annotations"}
_OTHER_STEPS = {
    *("size_divisor", "size_divisibility", "pad_size", "min_pixels", "rescale_offset", "include_top"),
    *("keep_aspect_ratio", "image_grid_pinpoints", "use_square_size", "return_codebook_pixels"),
}


def from_config(path: Path) -> PixelRecipe:
    with decoding(path, "a preprocessor_config.json"):
        config = read_settings(path, IMAGES)
        processor = _processor(config, path)
        cropping = {"do_center_crop": True, "crop_size": processor.crop} if processor.crop else {}
        config = processor.defaults | cropping | config | dict.fromkeys(processor.ignores, False)
        if "size" not in config and config.get("do_resize", True):
            raise InputError(path, "has no image size", "Give the model's preprocessor_config.json.")
        recipe = replace(
            _normalization(config, path),
            bgr=bool(config.get("do_flip_channel_order")),
            resample=Resampling(config.get("resample", processor.resample)),
            rounds_down=True,
        )
        if config.get("do_resize", True):
            recipe = _resizing(recipe, config, processor)
        _check_steps(config, processor, recipe, path)
        if not config.get("do_center_crop"):
            return recipe
        if "crop_size" not in config:
            raise InputError(path, "has do_center_crop but no crop_size", "Add it.")
        crop, size = _pair(config["crop_size"]), _pair(config["size"]) if processor.crops_first else None
        if processor.crop_pct and recipe.size not in (None, crop):
            raise InputError(path, "calib does not follow this processor's second crop", _BY_HAND)
        return replace(recipe, trim=(size[0] / crop[0], size[1] / crop[1])) if size else replace(recipe, size=crop)


def _processor(config: dict[str, Any], path: Path) -> _Processor:
    key = next((key for key in ("image_processor_type", "feature_extractor_type") if key in config), None)
    if key is None:  # written by hand, so it says all that there is
        return _Processor(by_edge="crop_pct" in config, crop_pct=config.get("crop_pct"), ignores=())
    name = re.sub("(imageprocessor|featureextractor)(fast|pil)?$", "", str(config[key]).lower())
    if name not in _PROCESSORS:
        fix = f"{_BY_HAND} If it only resizes, crops and normalizes, remove {key} from the file."
        raise InputError(path, f"calib does not follow the steps of {config[key]}", fix)
    return _PROCESSORS[name]


def _check_steps(config: dict[str, Any], processor: _Processor, recipe: PixelRecipe, path: Path) -> None:
    harmless = _FOLLOWED | _OF_LABELS | ({"do_pad"} if processor.pads_batches else set())
    if not config.get("do_pad", True):
        harmless |= {"pad_size"}
    steps = [
        key for key in config if config[key] and (key in _OTHER_STEPS or key.startswith("do_")) and key not in harmless
    ]
    if any(side % config.get("ensure_multiple_of", 1) for side in recipe.size or (1,)):
        steps.append("ensure_multiple_of")
    if steps:
        raise InputError(path, f"calib does not follow this processor's {steps[0]} step", _BY_HAND)


def _normalization(config: dict[str, Any], path: Path) -> PixelRecipe:
    scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    recipe = PixelRecipe(std=(scale,))
    if config.get("do_normalize", True):
        if "image_mean" not in config or "image_std" not in config:
            raise InputError(path, "has no image_mean and image_std", "Add them, or set do_normalize to false.")
        recipe = PixelRecipe(levels(config["image_mean"], scale), levels(config["image_std"], scale))
    usable = min(recipe.std) > 0 and math.isfinite(sum(recipe.mean + recipe.std))
    if not usable or {len(recipe.mean), len(recipe.std)} - {1, 3}:
        raise InputError(path, "image_mean or image_std is not usable", "Give 1 or 3 values, with image_std above 0.")
    return recipe


def _resizing(recipe: PixelRecipe, config: dict[str, Any], processor: _Processor) -> PixelRecipe:
    size = config["size"]
    if isinstance(size, int) and processor.by_edge:
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    keys = {key for key, value in size.items() if value is not None} if isinstance(size, dict) else {"height", "width"}
    if keys == {"max_height", "max_width"}:
        return replace(recipe, mode="letterbox", frame=_pair([size["max_height"], size["max_width"]]))
    if keys == {"height", "width"} and not processor.crop_pct:
        return replace(recipe, frame=_pair(size), size=_pair(size))
    if keys - {"longest_edge"} != {"shortest_edge"}:
        raise InputError("--preprocess", f"calib does not follow this processor's size of {size}", _BY_HAND)
    edge = _pair(size["shortest_edge"])
    if not processor.crop_pct:
        longest = _pair(size["longest_edge"])[0] if "longest_edge" in keys else None
        return replace(recipe, mode="crop", frame=edge, longest_edge=longest, multiple=processor.multiple)
    if edge[0] >= processor.stretches_from:
        return replace(recipe, frame=edge, size=edge)
    frame = _pair(int(edge[0] / (config.get("crop_pct") or processor.crop_pct)))
    return replace(recipe, mode="crop", frame=frame, size=None if processor.crop else edge)


def _pair(size: Any) -> Size:
    height, width = (
        (size["height"], size["width"]) if isinstance(size, dict) else size if isinstance(size, list) else [size] * 2
    )
    if min(int(height), int(width)) < 1:
        raise ValueError(f"{size} is not a size")
    return int(height), int(width)
