"""A picture with a model's boxes on it."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

from calib.objective.detections.rows import Rows

# Large enough to tell a person from a dog, and about 20 kB.
_SIDE, _QUALITY = 400, 70
_COLOURS = ("#ff3b30", "#00c853", "#2979ff", "#ffd600", "#d500f9", "#00e5ff", "#ff9100")
_LISTED = 8


def described(rows: Rows, names: Mapping[int, str]) -> str:
    found = [_label(rows, row, names) for row in range(len(rows.scores))]
    more = f" and {len(found) - _LISTED} more" if len(found) > _LISTED else ""
    return ", ".join(found[:_LISTED]) + more or "nothing"


def drawn(path: Path, rows: Rows, names: Mapping[int, str]) -> str | None:
    """A JPEG in base64, with boxes that are in the picture's own pixels. None if the file is out of reach."""
    from PIL import Image, ImageDraw, ImageOps  # slow to import, and few models get here

    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened).convert("RGB")
    except OSError:
        return None
    width = picture.width
    picture.thumbnail((_SIDE, _SIDE))
    pen = ImageDraw.Draw(picture)
    for row, box in enumerate([] if rows.boxes is None else (rows.boxes * picture.width / width).tolist()):
        colour, corner = _COLOURS[rows.class_indices[row] % len(_COLOURS)], (box[0], box[1])
        pen.line([corner, (box[2], box[1]), (box[2], box[3]), (box[0], box[3]), corner], colour, 2)
        pen.text((box[0] + 3, box[1] + 1), _label(rows, row, names), "white", stroke_width=1, stroke_fill="black")
    picture.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return base64.b64encode(file.getvalue()).decode()


def _label(rows: Rows, row: int, names: Mapping[int, str]) -> str:
    kind = int(rows.class_indices[row])
    return f"{names.get(kind, f'class {kind}')} {rows.scores[row]:.2f}"
