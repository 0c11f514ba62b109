"""The ways in which a layer can run. A target offers some, and a plan picks one for each layer."""

from enum import StrEnum


class Form(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    PER_SAMPLE = "per-sample"
    PER_ROW = "per-row"
    ROTATED = "rotated"
    WEIGHTS = "weights"
    FLOAT = "float"

    @property
    def is_integer(self) -> bool:
        return self not in (Form.WEIGHTS, Form.FLOAT)

    @property
    def finds_ranges(self) -> bool:
        """Whether its activations' range is found at run time."""
        return self.is_integer and self is not Form.STATIC

    @property
    def shares_ranges(self) -> bool:
        """Whether that range is one for a whole batch. Rows that were brought to one size first share it too."""
        return self is Form.DYNAMIC or self.scales_rows

    @property
    def scales_rows(self) -> bool:
        """Whether each row of its input is first divided by its own peak."""
        return self in (Form.PER_ROW, Form.ROTATED)
