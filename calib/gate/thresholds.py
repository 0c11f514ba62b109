"""Moved."""

from calib.objective.thresholds import OutputThresholds, Thresholds

__all__ = ["OutputThresholds", "Thresholds"]
