"""A picture with each model's boxes on it, and those that changed marked."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

from calib.objective.detections.rows import Indices, Rows, match
from calib.objective.expected import Array
from calib.objective.results import Change, Example, Mark

# Large enough to tell a person from a dog, and about 20 kB.
_SIDE, _QUALITY = 400, 70
_COLOURS = {"lost": "#ff3b30", "new": "#2979ff", "moved": "#ffd600", None: "#ffffff"}
_LISTED = 8
# At this overlap a box has shifted by a twentieth of its width, which the eye just notices.
_IN_PLACE = 0.9

Changes = list[Change | None]
"""For each row, what became of it. None if the other model has it too."""


def box_example(title: str, path: Path, before: Rows, after: Rows, names: Mapping[int, str]) -> Example:
    """The boxes are in the picture's own pixels."""
    ours, theirs, alike = match(before, after)
    sides = (before, _changes(before, ours, alike, "lost")), (after, _changes(after, theirs, alike, "new"))
    (float_text, float_marks), (text, marks) = (_described(rows, changes, names) for rows, changes in sides)
    float_picture, picture = (_drawn(path, rows, changes, names) for rows, changes in sides)
    return Example(title, float_text, text, float_picture, picture, float_marks, marks)


def _changes(rows: Rows, paired: Indices, alike: Array, unpaired: Change) -> Changes:
    overlaps = dict(zip(paired.tolist(), alike.tolist(), strict=True))
    return [
        unpaired if row not in overlaps else "moved" if overlaps[row] < _IN_PLACE else None
        for row in range(len(rows.scores))
    ]


def _described(rows: Rows, changes: Changes, names: Mapping[int, str]) -> tuple[str, tuple[Mark, ...]]:
    """Of too many to list, those that changed."""
    text, marks = "", []
    for row in sorted(sorted(range(len(changes)), key=lambda row: changes[row] is None)[:_LISTED]):
        text += ", " * bool(text)
        label = _label(rows, row, names)
        if change := changes[row]:
            marks.append(Mark(len(text), len(text) + len(label), change))
        text += label
    more = f" and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    return text + more or "nothing", tuple(marks)


def _drawn(path: Path, rows: Rows, changes: Changes, names: Mapping[int, str]) -> str | None:
    """A JPEG in base64. None if the file is out of reach."""
    from PIL import Image, ImageDraw, ImageOps  # slow to import, and few models get here

    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened).convert("RGB")
    except OSError:
        return None
    width = picture.width
    picture.thumbnail((_SIDE, _SIDE))
    pen = ImageDraw.Draw(picture)
    boxes = [] if rows.boxes is None else (rows.boxes * picture.width / width).tolist()
    for row, box in sorted(enumerate(boxes), key=lambda entry: changes[entry[0]] is not None):
        change, corner = changes[row], (box[0], box[1])
        pen.line(
            [corner, (box[2], box[1]), (box[2], box[3]), (box[0], box[3]), corner], _COLOURS[change], 3 if change else 1
        )
        if change:
            label = f"{change}: {_label(rows, row, names)}"
            pen.text((box[0] + 4, box[1] + 2), label, "white", stroke_width=1, stroke_fill="black")
    picture.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return base64.b64encode(file.getvalue()).decode()


def _label(rows: Rows, row: int, names: Mapping[int, str]) -> str:
    kind = int(rows.class_indices[row])
    return f"{names.get(kind, f'class {kind}')} {rows.scores[row]:.2f}"
