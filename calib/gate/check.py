"""Moved."""

from calib.objective.check import Check, bounded, uncomputable

__all__ = ["Check", "bounded", "uncomputable"]
