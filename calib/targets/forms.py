"""The ways in which a layer can run. A target offers some, and a plan picks one for each layer."""

from enum import StrEnum


class Form(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    PER_SAMPLE = "per-sample"
    WEIGHTS = "weights"
    FLOAT = "float"

    @property
    def is_integer(self) -> bool:
        return self in (Form.STATIC, Form.DYNAMIC, Form.PER_SAMPLE)
