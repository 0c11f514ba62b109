"""Turning arrays into exactly what the model accepts, or saying why that would lose something."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calib.data.signature import TensorSpec, describe, listed
from calib.errors import InputError

UNNAMED = ""
"""The key of an array from a format that has no names."""


def match_names(keys: Sequence[str], wanted: Sequence[TensorSpec], subject: object) -> dict[str, str]:
    """The key that holds each wanted input. Other keys, such as labels, are passed over."""
    missing = [spec.name for spec in wanted if spec.name not in keys]
    if not missing:
        return {spec.name: spec.name for spec in wanted}
    if len(wanted) == 1 and list(keys) in ([UNNAMED], ["arr_0"]):  # arr_0 is np.savez's word for no name
        return {wanted[0].name: keys[0]}
    if list(keys) == [UNNAMED]:
        fix = "Use .npz files keyed by input name or a subfolder for each input, or fix the others with --input."
        raise InputError(subject, f"holds one array, but the model takes {listed(wanted)}", fix)
    cause = (
        f"has no {missing[0]!r}: it holds {', '.join(map(repr, keys)) or 'nothing'}; the model takes {listed(wanted)}"
    )
    raise InputError(subject, cause, f"Name the arrays after the inputs, or pass --input {missing[0]}=VALUE.")


def conform(array: ArrayLike, spec: TensorSpec, subject: object) -> NDArray[Any]:
    """The array in the input's type and with its batch axis. One row of a fixed batch stays one row."""
    try:
        given = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(subject, f"{spec.name} is not an array ({error})", f"Give {spec}.") from error
    shape = batched_shape(given.shape, spec)
    if shape is None:
        raise InputError(subject, _mismatch(given, spec), _shape_fix(given.shape, spec))
    return np.asarray(cast(given, spec, subject).reshape(shape), order="C")


def batched_shape(shape: tuple[int, ...], spec: TensorSpec) -> tuple[int, ...] | None:
    """The shape to feed, or None if the input cannot take such an array."""
    if spec.accepts(shape):
        return shape
    if not spec.shape:
        return () if shape == (1,) else None
    for candidate in (shape, (1, *shape)):
        if candidate[:1] == (1,) and spec.accepts((spec.fixed(0) or 1, *candidate[1:])):
            return candidate
    return None


def unflatten(
    count: int, spec: TensorSpec, subject: object, image_size: tuple[int, int] | None = None, *, stacked: bool = False
) -> tuple[int, ...]:
    """The shape of `count` values that came without one. If `stacked`, they may be many samples."""
    if spec.shape is None:
        raise InputError(subject, f"has no shape, and the model gives none for {spec.name}", "Use .npy or .npz files.")
    sizes = [spec.fixed(axis) for axis in range(len(spec.shape))]
    if len(sizes) > 1:
        sizes[0] = sizes[0] or 1
    if image_size and sizes.count(None) == 2:
        sides = iter(image_size)
        sizes = [next(sides) if size is None else size for size in sizes]
    if sizes.count(None) > 1:
        fix = "Give an image's size with --size, or use .npy or .npz files."
        raise InputError(subject, f"has no shape, and {spec} leaves more than one axis open", fix)
    known = math.prod(size for size in sizes if size is not None)
    if count and known and count % known == 0 and (None in sizes or count == known):
        return tuple(count // known if size is None else size for size in sizes)
    row = tuple(size for size in sizes[1:] if size is not None)
    if count and known and None not in sizes:
        rows, rest = divmod(count, math.prod(row))
        if not rest and (stacked or (rows == 1 and row)):
            return (rows, *row)
    cause = f"holds {count:,} values, but {spec} takes {'a multiple of ' if None in sizes else ''}{known:,}"
    raise InputError(subject, cause, f"Give one whole sample, as {spec.dtype.name}.")


def cast(array: NDArray[Any], spec: TensorSpec, subject: object) -> NDArray[Any]:
    """Floats may round to a narrower float. Any other change of value is refused."""
    if spec.dtype.kind == "O":
        return _strings(array, spec, subject)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise InputError(subject, _mismatch(array, spec), f"Save it as {spec.dtype.name}.")
    if array.dtype.kind not in "biu" and array.size and np.isnan(array.min()):
        raise InputError(subject, f"{spec.name} holds NaN", "Repair or remove the sample.")
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
        rounds = spec.dtype.kind == "f" and array.dtype.kind not in "biu"
        lost = np.isinf(converted) & np.isfinite(array) if rounds else converted != array
    if lost.any():
        cause = f"{_mismatch(array, spec)}, and {array[lost].flat[0]} does not survive the conversion"
        raise InputError(subject, cause, f"Save it as {spec.dtype.name}, with the values that the model should see.")
    return converted


def _strings(array: NDArray[Any], spec: TensorSpec, subject: object) -> NDArray[Any]:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(subject, _mismatch(array, spec), "Save it as an array of strings.")
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    return np.array(texts, dtype=object).reshape(array.shape)


def _mismatch(array: NDArray[Any], spec: TensorSpec) -> str:
    return f"the model wants {spec}, but got {describe(array.dtype, array.shape)}"


def _shape_fix(shape: tuple[int, ...], spec: TensorSpec) -> str:
    if len(shape) >= 3:
        *batch, first, second, third = shape
        if batched_shape((*batch, third, first, second), spec):
            return "The channels are last: move them before the height, as np.moveaxis(array, -1, -3) does."
        if batched_shape((*batch, second, third, first), spec):
            return "The channels are first: move them last, as np.moveaxis(array, -3, -1) does."
    return "Save the samples in the model's shape."
