"""Which formats the options and the target leave open to each matrix."""

import math
from dataclasses import dataclass

import onnxruntime as ort

from calib.errors import InputError, suggest
from calib.graph.experts import is_router
from calib.graph.matrices import Matrix
from calib.numerics.compensation import USUAL_BLOCK
from calib.numerics.rounding import Format
from calib.numerics.weights import EXPANDED, FLOAT16, INT8, WEIGHT_FORMATS
from calib.options import BLOCK_SIZES, Options
from calib.plan.settings import LayerSettings, layer_settings, matches, rules_of
from calib.runtime.versions import has_runtime
from calib.targets.target import Target

ROWS = Format(8, None)
# Blocks of 16 would be more accurate still, but decode no faster than 8 bits do.
_MIXED_BLOCKS = (64, USUAL_BLOCK)
# At 8 bits, smaller blocks gain next to nothing.
_WIDE_BLOCK = 128
NO_HALF_KERNEL = "only products in blocks have a float16 kernel, and the integer sums of a whole row overflow float16"


@dataclass(frozen=True)
class Menu:
    usual: Format | None
    """What the matrix gets if no limit asks for more or less. None is float."""
    others: tuple[Format | None, ...] = ()
    reason: str = ""


def menus_for(matrices: list[Matrix], options: Options, target: Target) -> dict[str, Menu]:
    rules, menus = rules_of(options), {}
    for rule in rules:
        if not any(matches(rule.match, node) for matrix in matrices for node in matrix.nodes):
            names = (matrix.name for matrix in matrices)
            raise InputError(rule.match, "no layer has this name or op type", suggest(rule.match, names))
    head = next(matrix for matrix in reversed(matrices) if matrix.product)
    for matrix in matrices:
        asked = layer_settings(options, [one for one in rules if any(matches(one.match, n) for n in matrix.nodes)])
        menus[matrix.name] = _menu(matrix, asked, options, target, is_table=matrix is head or bool(matrix.lookup))
        if not _runs_here(menus[matrix.name].usual):  # the gate would only find out after all the work
            cause = f"version {ort.__version__} cannot run 8-bit weights in blocks"
            raise InputError("onnxruntime", cause, "Install 1.23 or newer.")
    if not any(menu.usual for menu in menus.values()):
        raise InputError("--exclude", "every layer would stay in float", "Exclude fewer layers.")
    return menus


def in_blocks(matrix: Matrix, bits: int, block: int | None = None) -> Format:
    """Or the nearest that the matrix's width allows."""
    block = math.gcd(matrix.shape[1], block or USUAL_BLOCK)
    return Format(bits, block) if block in BLOCK_SIZES else ROWS


def name_of_format(form: Format | None) -> str:
    """As `--weights` has it."""
    if form is not None and form.expanded:
        return next(named.name for named in EXPANDED if Format.of(named) == form)
    return f"int{form.bits}" if form else "float"


def format_named(matrix: Matrix, weights: str, block: int | None) -> Format:
    named = WEIGHT_FORMATS[weights]
    if matrix.picker:  # no kernel takes its blocks
        return Format(named.bits, USUAL_BLOCK, expanded=True) if named.bits < 8 else ROWS
    if named.is_expanded:
        return Format.of(named, block)
    return in_blocks(matrix, named.bits, block) if block or named.is_blocked else ROWS


def _menu(matrix: Matrix, asked: LayerSettings, options: Options, target: Target, *, is_table: bool) -> Menu:
    # Only the kernel for blocks runs on a GPU, or in float16.
    needs_blocks = matrix.product is not None and (not target.integer_kinds or options.float_type == FLOAT16.name)
    block, is_wide = asked.block_size, asked.weights == INT8.name
    whole = in_blocks(matrix, 8, _WIDE_BLOCK) if needs_blocks else ROWS
    named = whole if is_wide and not block else format_named(matrix, asked.weights, block)
    if asked.exclude:
        return Menu(None, reason="excluded")
    if matrix.picker:
        return Menu(named, reason="a stack of experts, which becomes float again at load")
    if needs_blocks and not whole.block:
        return Menu(None, reason=f"it needs blocks, and {matrix.shape[1]} inputs do not divide into any")
    if options.float_type == FLOAT16.name and needs_blocks and (named.expanded or options.standard_ops):
        given = "--standard-ops" if options.standard_ops else f"{asked.weights} weights"
        cause = f"{NO_HALF_KERNEL}. There are no blocks at run time with {given}"
        raise InputError("--float-type", cause, "Leave it out, or use int8 or int4 weights with no --standard-ops.")
    if named.expanded and (needs_blocks or (options.block_size and not asked.ruled("weights"))):
        cause = f"{asked.weights} becomes plain int8 at load, and WebGPU and --block-size need blocks"
        raise InputError("--weights", cause, "Choose int4 or int8.")
    if named.scales_blocks and options.standard_ops:
        cause = "only ONNX Runtime's own MatMulNBits multiplies blocks, which int4, WebGPU and --block-size need"
        raise InputError("--standard-ops", cause, "Leave it out, or use --weights int4-expanded.")
    if asked.ruled("weights"):
        return Menu(named, reason="as a rule asks")
    if not is_table and is_router(matrix):
        return Menu(None, reason="a router, whose slightest error gives a token another expert")

    # The head's errors reach the predictions undamped, so narrow --weights pass it by.
    usual, others = whole if is_table and not is_wide else named, list[Format | None]()
    may_change_bits = is_wide or is_table
    if not options.standard_ops and (may_change_bits or named.scales_blocks):
        others += [in_blocks(matrix, 4, size) for size in ([block] if block else _MIXED_BLOCKS)]
        # Browsers have no architecture, and transformers.js 3 has no kernel for 8 bits in blocks.
        others += [in_blocks(matrix, 8, block or _WIDE_BLOCK)] * (may_change_bits and target.architecture is not None)
    if may_change_bits and not usual.scales_blocks and target.folds_constants:
        others += map(Format.of, EXPANDED)
    others += [None] * (is_wide and options.optimize != "coverage")
    return Menu(usual, tuple(form for form in dict.fromkeys(others) if form != usual and _runs_here(form)))


def _runs_here(form: Format | None) -> bool:
    return not (form and form.scales_blocks and form.bits == 8) or has_runtime(1, 23)
