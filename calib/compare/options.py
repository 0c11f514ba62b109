"""Moved."""

from calib.objective.options import CompareOptions

__all__ = ["CompareOptions"]
