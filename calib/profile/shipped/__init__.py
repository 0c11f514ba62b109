"""The profiles that come with calib. Each was written by `calib profile` on the CPU that it names."""

from pathlib import Path

SHIPPED_PROFILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.json"))}
DEFAULT_PROFILE = "x86-avx2"
"""Integers gain least without VNNI, so a plan that is faster there should be on newer CPUs too."""
