"""The inner loops of rounding, over one block of columns. Arrays are [column, row], so that rows are vectorized.

`adjusted` is `weights` with their share of the errors of earlier blocks. Without palettes, a code is its own integer.
"""

from typing import Any

import numpy as np

from calib.numerics.compiling import compiled
from calib.numerics.palettes import HALF_STEPS
from calib.numerics.weights import Floats

_LANES = 64


@compiled(error_model="numpy")
def round_block(
    weights: Floats,
    adjusted: Floats,
    feedback: Floats,
    scales: Floats,
    low: int,
    high: int,
    pair_limit: int,
    picks: Any,
    palettes: Any,
    nearest_codes: Any,
    codes: Any,
    errors: Floats,
) -> None:
    count = len(scales)
    wanted, integers = np.empty(count, np.float32), np.zeros(count, np.float32)
    for column in range(len(weights)):
        for row in range(count):
            wanted[row] = adjusted[column, row]
        for earlier in range(column):
            share = feedback[column, earlier]
            if share != 0:
                for row in range(count):
                    wanted[row] += share * errors[earlier, row]
        # The second of a pair has only the room that the first has left.
        room = np.float32(pair_limit if pair_limit and column % 2 else 1e9)
        if len(palettes):
            for row in range(count):
                least, most = max(np.float32(low), -room - integers[row]), min(np.float32(high), room - integers[row])
                steps, palette = min(max(wanted[row] / scales[row], least), most), picks[row]
                code, upward = nearest_codes[palette, int(2 * steps + HALF_STEPS)], 1 if palette < 128 else -1
                while palettes[palette, code] > most:
                    code -= upward
                while palettes[palette, code] < least:
                    code += upward
                codes[column, row], integers[row] = code, palettes[palette, code]
        else:
            for row in range(count):
                least, most = max(np.float32(low), -room - integers[row]), min(np.float32(high), room - integers[row])
                integers[row] = min(max(np.rint(wanted[row] / scales[row]), least), most)
                codes[column, row] = integers[row]
        for row in range(count):
            errors[column, row] = weights[column, row] - integers[row] * scales[row]


@compiled(error_model="numpy", fastmath={"contract", "nnan", "nsz"})
def pick_best(
    weights: Floats,
    adjusted: Floats,
    feedback: Floats,
    costs: Floats,
    tried: Any,
    tried_scales: Floats,
    low: int,
    high: int,
    nearest: Any,
    picks: Any,
) -> None:
    """Round the block with each of the `tried` picks, [trial, row], and keep for each row the one that costs least."""
    width, count = weights.shape
    least, most = np.float32(low), np.float32(high)
    begun, wanted = np.zeros((width, _LANES), np.float32), np.zeros((width, _LANES), np.float32)
    own, integer = np.zeros((width, _LANES), np.float32), np.zeros(_LANES, np.float32)
    scale, inverse, error = np.ones(_LANES, np.float32), np.ones(_LANES, np.float32), np.zeros(_LANES, np.float32)
    loss, best = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    middle, place, flat = np.zeros(_LANES, np.int32), np.zeros(_LANES, np.uint32), nearest.ravel()
    for first in range(0, count, _LANES):
        lanes = min(_LANES, count - first)
        begun[:, :lanes], own[:, :lanes] = adjusted[:, first : first + lanes], weights[:, first : first + lanes]
        for trial in range(len(tried)):
            for lane in range(lanes):
                scale[lane] = tried_scales[trial, first + lane]
                middle[lane] = (2 * tried[trial, first + lane] + 1) * HALF_STEPS
                inverse[lane], loss[lane] = 1 / scale[lane], 0
            for column in range(width):
                for lane in range(_LANES):
                    wanted[column, lane] = begun[column, lane]
            for column in range(width):
                if len(flat):
                    for lane in range(_LANES):
                        steps = min(max(wanted[column, lane] * inverse[lane], least), most)
                        place[lane] = max(middle[lane] + np.int32(np.floor(steps + steps)), 0)
                    for lane in range(_LANES):
                        integer[lane] = flat[place[lane]]
                else:
                    for lane in range(_LANES):
                        integer[lane] = min(max(np.rint(wanted[column, lane] * inverse[lane]), least), most)
                for lane in range(_LANES):
                    # In steps, since the squares of very small or large weights leave float32.
                    missed = (wanted[column, lane] - integer[lane] * scale[lane]) * inverse[lane]
                    loss[lane] += costs[column] * missed * missed
                    error[lane] = own[column, lane] - integer[lane] * scale[lane]
                for later in range(column + 1, width):
                    share = feedback[later, column]
                    if share != 0:
                        for lane in range(_LANES):
                            wanted[later, lane] += share * error[lane]
            for lane in range(lanes):
                total = loss[lane] * (scale[lane] / tried_scales[0, first + lane]) ** 2
                if trial == 0 or total < best[lane]:
                    best[lane], picks[first + lane] = total, tried[trial, first + lane]
