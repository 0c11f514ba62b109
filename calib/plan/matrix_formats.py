"""Which formats the options and the target leave open to each matrix."""

import math
from dataclasses import dataclass

from calib.errors import InputError, suggest
from calib.graph.experts import is_router
from calib.graph.matrices import Matrix
from calib.numerics.compensation import USUAL_BLOCK
from calib.numerics.rounding import Format
from calib.numerics.weights import WEIGHT_FORMATS
from calib.options import BLOCK_SIZES, Options
from calib.plan.settings import LayerSettings, layer_settings, matches, rules_of
from calib.targets.target import Target

ROWS = Format(8, None)
# Blocks of 16 would be more accurate still, but decode no faster than 8 bits do.
_MIXED_BLOCKS = (64, USUAL_BLOCK)
# At 8 bits, smaller blocks gain next to nothing.
_WIDE_BLOCK = 128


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
        menus[matrix.name] = _menu(matrix, asked, target, is_table=matrix is head or matrix.lookup is not None)
    if not any(menu.usual for menu in menus.values()):
        raise InputError("--exclude", "every layer would stay in float", "Exclude fewer layers.")
    return menus


def in_blocks(matrix: Matrix, bits: int, block: int | None = None) -> Format:
    """Or the nearest that the matrix's width allows."""
    block = math.gcd(matrix.shape[1], block or USUAL_BLOCK)
    return Format(bits, block) if block in BLOCK_SIZES else ROWS


def format_named(matrix: Matrix, weights: str, block: int | None) -> Format:
    named = WEIGHT_FORMATS[weights]
    if named.is_expanded:
        return Format.of(named, block)
    return in_blocks(matrix, named.bits, block) if block or named.is_blocked else ROWS


def _menu(matrix: Matrix, asked: LayerSettings, target: Target, *, is_table: bool) -> Menu:
    needs_blocks, block = matrix.product is not None and not target.integer_kinds, asked.block_size
    whole = in_blocks(matrix, 8, _WIDE_BLOCK) if needs_blocks else ROWS
    named = whole if asked.weights == "int8" and not block else format_named(matrix, asked.weights, block)
    if asked.exclude:
        return Menu(None, reason="excluded")
    if needs_blocks and not whole.block:
        return Menu(None, reason=f"it needs blocks, and {matrix.shape[1]} inputs do not divide into any")
    if asked.ruled("weights"):
        return Menu(named, reason="as a rule asks")
    if not is_table and is_router(matrix):
        return Menu(None, reason="a router, whose slightest error gives a token another expert")
    narrow = tuple(in_blocks(matrix, 4, size) for size in ([block] if block else _MIXED_BLOCKS))
    wide = (in_blocks(matrix, 8, _WIDE_BLOCK),) if asked.weights == "int8" and not is_table else ()
    # The head's errors reach the predictions undamped, so --weights int4 passes it by.
    return Menu(whole if is_table and asked.weights != "int8" else named, narrow + wide)
