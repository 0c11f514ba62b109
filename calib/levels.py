"""The weight formats that expand to int8 when the model loads. Each is only the levels that its codes stand for.

A format has 2**bits levels, for 2 to 7 bits. They rise from -1 at least to 1 at most, and have both signs. A block's
multiplier scales them. Stored plans hold codes, so a format's levels must never change.
"""

Levels = tuple[float, ...]

# Levels lie closer together near zero, where most weights are. This is their spacing there, against an even one.
_MIDDLE_SPACING = 0.72
# They are off centre by this share of a step, so that a negative multiplier gives the values between them.
_OFFSET = 0.25


def tapered(bits: int) -> Levels:
    even = (code / ((2**bits - 1) / 2 + _OFFSET) - 1 for code in range(2**bits))
    return tuple(level * (_MIDDLE_SPACING + (1 - _MIDDLE_SPACING) * level * level) for level in even)


LEVELS: dict[str, Levels] = {
    "int2": tapered(2),
    "int3": tapered(3),
    "int4-expanded": tapered(4),
    "int5": tapered(5),
    "int6": tapered(6),
    "int7": tapered(7),
}
"""By the name that --weights, rules and plans use."""
