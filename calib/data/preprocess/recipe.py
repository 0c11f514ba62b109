"""How an image is resized and normalized: the steps, whoever chose them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Resampling

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class PixelRecipe:
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Both in grey levels from 0 to 255, for red, green and blue."""
    bgr: bool = False
    resample: Resampling | None = Resampling.BILINEAR
    """None is OpenCV's bilinear, which does not smooth."""
    mode: str = "stretch"
    """How the image meets `frame`: stretched to it, covering it (crop) or inside it (letterbox)."""
    frame: Size | None = None
    """None leaves the image at its own size."""
    size: Size | None = None
    """The centre that is then cut out, or padded to."""
    longest_edge: int | None = None
    rounds_down: bool = False
    """Round as Hugging Face's processors do."""
    rounds_up: bool = False
    """Round as Ultralytics does when it validates."""
    fill: int = 0
    multiple: int = 1
    """The resized sides are rounded down to a multiple of this."""
    trim: tuple[float, float] | None = None
    """Before resizing, cut out a centre whose height and width are these shares of the shorter side."""

    def resized(self, height: int, width: int) -> Size:
        if self.frame is None or self.mode == "stretch":
            return self.frame or (height, width)
        if self.rounds_up and self.mode == "letterbox":
            # It first brings the longer side to the frame's, and then only ever shrinks.
            edge = max(self.frame)
            height, width = (min(math.ceil(side * (edge / max(height, width))), edge) for side in (height, width))
            if height <= self.frame[0] and width <= self.frame[1]:
                return height, width
        if not self.rounds_down:
            # Ratios stay fractions, so that the side that meets the frame does so exactly.
            ratios = [(self.frame[0], height), (self.frame[1], width)]
            new, old = (max if self.mode == "crop" else min)(ratios, key=lambda ratio: ratio[0] / ratio[1])
            sides = round(height * new / old), round(width * new / old)
        elif self.mode == "crop":
            sides = self._covering(self.frame, height, width)
        else:
            scale = min(self.frame[0] / height, self.frame[1] / width)
            sides = int(height * scale), int(width * scale)
        height, width = (max(self.multiple, side - side % self.multiple) for side in sides)
        return height, width

    def _covering(self, frame: Size, height: int, width: int) -> Size:
        """The order of the float operations is theirs, since it decides the last pixel."""
        by_height = frame[0] * width >= frame[1] * height
        (fitted, other), edge = (height, width) if by_height else (width, height), float(frame[not by_height])
        if self.longest_edge and other / fitted * edge > self.longest_edge:
            edge = self.longest_edge * fitted / other
        sides = (fitted, other) if round(edge) == fitted else (round(edge), int(edge * other / fitted))
        return sides if by_height else sides[::-1]

    def sized(self, size: Size) -> "PixelRecipe":
        """The same recipe for another size, with the same share of the border cropped away."""
        if size == self.size:
            return self
        margin = self.frame[0] / self.size[0] if self.frame and self.size else 1
        return replace(
            self, frame=(int(size[0] * margin), int(size[1] * margin)), size=size, longest_edge=None, multiple=1
        )


def levels(values: Any, scale: float = 255) -> tuple[float, ...]:
    return tuple(scale * float(value) for value in (values if isinstance(values, list | tuple) else [values]))
