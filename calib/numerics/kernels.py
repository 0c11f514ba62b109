"""The compiled loops that see every activation. They are cached on disk and release the GIL.

Floats are compared as integers here: the compiler vectorizes an integer minimum, and not a float one. Floats are added
in a stated order: given a choice, the compiler picks one order for a fresh kernel and another for the cached one.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir as llvm
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from calib.numerics.compiling import compiled

Floats = NDArray[np.float32]
Ordered = NDArray[np.int32]
Counts = NDArray[np.uint32]

_MAGNITUDE = np.int32(0x7FFFFFFF)
_INFINITY = np.int32(0x7F800000)
NO_LOW, NO_HIGH = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
"""What the ordered minimum and maximum of nothing are."""

TENSORS_PER_CALL = 8
"""A thread that comes back from a call may have to wait for the GIL, which takes longer than a small tensor does."""
# Zeros, half of what a Relu gives, take turns among the first bins so that no increment waits for the last.
ZERO_BINS = 16
# So short that the processor makes one block's keys while it is still counting the last block's.
_BLOCK = 64
_LANES = 16

# Indices are unsigned throughout: a signed one is checked for wrap-around, which stops vectorization.
_at = np.uint64
_inlined = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


def from_ordered(ordered: Ordered) -> Floats:
    """The floats behind ordered integers. `NO_LOW` and `NO_HIGH` become NaN."""
    return (ordered ^ ((ordered >> 31) & _MAGNITUDE)).view(np.float32)


@_inlined
def _ordered(value: np.float32) -> np.int32:
    bits = np.float32(value).view(np.int32)
    return np.int32(bits ^ np.int32(np.int32(bits >> 31) & _MAGNITUDE))


@_inlined
def _is_finite(ordered: np.int32) -> np.bool_:
    return ~_INFINITY < ordered < _INFINITY


@_inlined
def _key(value: np.float32, lane: int) -> np.uint16:
    key = np.uint16(np.float32(value).view(np.int32) >> 16)
    return key if np.uint16(key & 0x7FFF) >= ZERO_BINS else np.uint16(lane & (ZERO_BINS - 1))


@_inlined
def _count_bins(values: Floats, counts: Counts, keys: NDArray[np.uint16]) -> tuple[np.int32, np.int32]:
    """Add the values to a dense `Histogram`. Returns their ordered minimum and maximum, finite or not."""
    low, high, fours = NO_LOW, NO_HIGH, keys.view(np.uint64)
    in_blocks = len(values) - len(values) % _BLOCK
    for start in range(0, in_blocks, _BLOCK):
        for lane in range(_BLOCK):
            value = values[_at(start + lane)]
            keys[_at(lane)] = _key(value, lane)
            low, high = min(low, _ordered(value)), max(high, _ordered(value))
        for index in range(_BLOCK // 4):
            four = fours[_at(index)]
            for shift in range(0, 64, 16):
                counts[np.uint16(four >> _at(shift))] += 1
    for index in range(in_blocks, len(values)):
        counts[_key(values[index], index)] += 1
        low, high = min(low, _ordered(values[index])), max(high, _ordered(values[index]))
    return low, high


@_inlined
def _reduce_rows(values: Floats, lows: Ordered, highs: Ordered, sums: Floats, squares: Floats) -> None:
    for start in range(0, len(values), len(lows)):
        for channel in range(len(lows)):
            at, value = _at(channel), values[_at(start + channel)]
            lows[at], highs[at] = min(lows[at], _ordered(value)), max(highs[at], _ordered(value))
            sums[at] += value
            squares[at] += value * value


def _emit_lane_sums(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values, start, blocks = arguments
    lanes = llvm.VectorType(llvm.FloatType(), _LANES)
    data = context.make_array(signature.args[0])(context, builder, values).data
    first = builder.bitcast(builder.gep(data, [start]), lanes.as_pointer())
    totals = [cgutils.alloca_once_value(builder, lanes(None)) for _ in range(2)]
    with cgutils.for_range(builder, blocks) as loop:
        block = builder.load(builder.gep(first, [loop.index]), align=4)
        for total, term in zip(totals, (block, builder.fmul(block, block)), strict=True):
            builder.store(builder.fadd(builder.load(total), term), total)
    return context.make_tuple(builder, signature.return_type, [_emit_fold(builder, builder.load(t)) for t in totals])


def _emit_fold(builder: Any, lanes: Any) -> Any:
    """Add the upper half of the lanes to the lower, until one is left."""
    index = llvm.IntType(32)
    while half := lanes.type.count // 2:
        picks = (llvm.VectorType(index, half)(list(range(first, first + half))) for first in (0, half))
        lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, pick) for pick in picks))
    return builder.extract_element(lanes, index(0))


def _type_lane_sums(_: Any, values: Any, start: Any, blocks: Any) -> Any:
    return numba.types.UniTuple(numba.float32, 2)(values, numba.intp, numba.intp), _emit_lane_sums


_lane_sums: Any = intrinsic(_type_lane_sums)
"""The sum and the sum of squares of `blocks` times `_LANES` values from `start` on, each lane added on its own."""


@_inlined
def _reduce_planes(values: Floats, run: int, lows: Ordered, highs: Ordered, sums: Floats, squares: Floats) -> None:
    for start in range(0, len(values), len(lows) * run):
        for channel in range(len(lows)):
            first, low, high = start + channel * run, lows[channel], highs[channel]
            for index in range(run):
                ordered = _ordered(values[_at(first + index)])
                low, high = min(low, ordered), max(high, ordered)
            lows[channel], highs[channel] = low, high
            total, square = _lane_sums(values, first, run // _LANES)
            for index in range(run - run % _LANES, run):
                value = values[_at(first + index)]
                total += value
                square += value * value
            sums[channel] += total
            squares[channel] += square


@_inlined
def _reduce_finite(
    values: Floats, run: int, lows: Ordered, highs: Ordered, sums: Floats, squares: Floats
) -> tuple[np.int32, np.int32]:
    """The slow way, for a tensor that holds NaN or infinity. Returns the ordered bounds of its other values."""
    low, high = NO_LOW, NO_HIGH
    for index, value in enumerate(values):
        ordered = _ordered(value)
        if _is_finite(ordered):
            low, high = min(low, ordered), max(high, ordered)
            if len(lows):
                channel = index // run % len(lows)
                lows[channel], highs[channel] = min(lows[channel], ordered), max(highs[channel], ordered)
                sums[channel] += value
                squares[channel] += value * value
    return low, high


@_inlined
def _move_to_limbs(sums: Floats, limbs: NDArray[np.int64], first: int) -> None:
    """Add the sums to the dense `ExactSums` of the channels from `first` on, and leave them zero."""
    for channel in range(len(sums)):
        bits = np.float32(sums[channel]).view(np.int32)
        sums[channel] = 0
        exponent = (bits >> 23) & 0xFF  # an overflow to infinity counts as 2**128
        if exponent:
            shifted = ((bits & 0x7FFFFF) | 0x800000) << (exponent & 15)
            limbs[_at(exponent >> 4), _at(first + channel)] += -shifted if bits < 0 else shifted


def _array(dtype: numba.types.Type, rank: int) -> numba.types.Array:
    return numba.types.Array(dtype, rank, "C")


# Stated, so that read-only and writable tensors can share a tuple.
_OBSERVE_ARGUMENTS = (
    numba.types.UniTuple(_array(numba.float32, 1).copy(readonly=True), TENSORS_PER_CALL),
    *(_array(numba.int64, 2), _array(numba.uint32, 2), _array(numba.int32, 2)),
    *(_array(numba.int32, 2), _array(numba.int64, 3), _array(numba.float32, 2)),
)


@compiled(_OBSERVE_ARGUMENTS)
def observe(
    tensors: tuple[Floats, ...],
    places: NDArray[np.int64],
    counts: Counts,
    bounds: Ordered,
    edges: Ordered,
    limbs: NDArray[np.int64],
    room: Floats,
) -> None:
    """Add flat tensors to the totals. No index is checked.

    `places` has a row for each tensor in use: its row in `counts` and `bounds`, its first channel in `edges` and
    `limbs`, its number of channels or else zero, and how many neighbouring values share a channel. `room` is two rows
    of zeros, as long as the most channels.
    """
    keys = np.empty(_BLOCK, np.uint16)
    for index in range(len(places)):
        values, (row, first, channels, run) = tensors[index], places[index]
        lows, highs = edges[0, first : first + channels], edges[1, first : first + channels]
        sums, squares = room[0, :channels], room[1, :channels]
        low, high = _count_bins(values, counts[row], keys)
        if not (_is_finite(low) and _is_finite(high)):
            low, high = _reduce_finite(values, run, lows, highs, sums, squares)
        elif channels and run == 1:
            _reduce_rows(values, lows, highs, sums, squares)
        elif channels:
            _reduce_planes(values, run, lows, highs, sums, squares)
        bounds[row, 0], bounds[row, 1] = low, high
        _move_to_limbs(sums, limbs[0], first)
        _move_to_limbs(squares, limbs[1], first)
