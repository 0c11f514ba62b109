"""What the options ask of each matrix, and which of them a language model cannot honour."""

import math
from dataclasses import dataclass
from typing import Any

from calib.errors import InputError, suggest
from calib.language.experts import is_router
from calib.language.matrices import Matrix
from calib.language.rounding import Format
from calib.options import BLOCK_SIZES, Options, Rule
from calib.plan.settings import matches

_BITS = {"int8": 8, "int4": 4}
_ROWS = Format(8, None)
USUAL_BLOCK = 32
# Blocks of 16 would be more accurate still, but decode no faster than 8 bits do.
_MIXED_BLOCKS = (64, USUAL_BLOCK)
_WIDE_BLOCK = 128
_TARGETS = ("cpu", "arm", "web", "webgpu")


@dataclass(frozen=True)
class Effort:
    calibration_tokens: int
    """Eight bits need only half of them."""
    probed_tokens: int


EFFORTS = {"fast": Effort(4096, 192), "default": Effort(16384, 384), "max": Effort(65536, 1536)}


@dataclass(frozen=True)
class Recipe:
    ladders: dict[str, tuple[Format, ...]]
    """The formats that each matrix may take, the smallest first."""
    reasons: dict[str, str]
    """For each matrix that has one format, or none."""

    @property
    def largest(self) -> dict[str, Format]:
        return {name: ladder[-1] for name, ladder in self.ladders.items()}


def check_honoured(options: Options) -> None:
    for weights in {options.weights, *(rule.weights for rule in options.rules)} - {None, *_BITS}:
        raise InputError("--weights", f"a language model cannot have {weights}", "Choose int8 or int4.")
    if options.target not in _TARGETS:
        cause = f"language models are written with ONNX Runtime's own ops, which {options.target} lacks"
        raise InputError("--target", cause, f"Choose from {', '.join(_TARGETS)}.")


def recipe_for(matrices: list[Matrix], options: Options, *, mixed: bool) -> Recipe:
    """With `mixed`, a matrix that no rule pins may have 4 bits or 8."""
    rules = [*options.rules, *(Rule(pattern, exclude=True) for pattern in options.exclude)]
    nodes = [node for matrix in matrices for node in matrix.nodes]
    for rule in rules:
        if not any(matches(rule.match, node) for node in nodes):
            raise InputError(
                rule.match, "no layer has this name or op type", suggest(rule.match, (m.name for m in matrices))
            )
    recipe = Recipe({}, {})
    head = next(matrix for matrix in reversed(matrices) if matrix.product)
    for matrix in matrices:
        own = [rule for rule in reversed(rules) if any(matches(rule.match, node) for node in matrix.nodes)]
        excluded, weights, block = (_last(own, key) for key in ("exclude", "weights", "block_size"))
        block = block or options.block_size
        is_table = matrix is head or matrix.lookup is not None
        # WebGPU has no product of integers, and would hand each to the CPU.
        on_gpu = options.target == "webgpu" and matrix.product is not None
        whole = in_blocks(matrix, 8, _WIDE_BLOCK) if on_gpu else _ROWS
        if excluded:
            recipe.reasons[matrix.name] = "excluded"
        elif on_gpu and not whole.block:
            recipe.reasons[matrix.name] = f"WebGPU needs blocks, and {matrix.shape[1]} inputs do not divide into any"
        elif not weights and matrix is not head and is_router(matrix):
            recipe.reasons[matrix.name] = "a router, whose slightest error gives a token another expert"
        elif mixed and not weights:
            narrow = (in_blocks(matrix, 4, size) for size in ([block] if block else _MIXED_BLOCKS))
            # Whole rows need several more nodes, which only a large product makes up for in a decoding step.
            # But transformers.js 3 has no kernel for 8 bits in blocks.
            wide = whole if is_table or options.target == "web" else in_blocks(matrix, 8, _WIDE_BLOCK)
            ladder = [*narrow, *[wide] * (is_table or options.weights == "int8")]
            recipe.ladders[matrix.name] = tuple(dict.fromkeys(ladder))
        else:
            # The head's errors reach the predictions undamped, so --weights int4 passes it by.
            bits = _BITS[weights] if weights else 8 if is_table else _BITS[options.weights]
            has_blocks = bits == 4 or (block and _BITS[weights or options.weights] == 8)
            recipe.ladders[matrix.name] = (in_blocks(matrix, bits, block or USUAL_BLOCK) if has_blocks else whole,)
            recipe.reasons[matrix.name] = "as a rule asks" if weights else ""
    if not recipe.ladders:
        raise InputError("--exclude", "every layer would stay in float", "Exclude fewer layers.")
    return recipe


def in_blocks(matrix: Matrix, bits: int, block: int) -> Format:
    """Or the nearest that the matrix's width allows."""
    block = math.gcd(matrix.shape[1], block)
    return Format(bits, block) if block in BLOCK_SIZES else _ROWS


def _last(newest_first: list[Rule], key: str) -> Any:
    return next((value for rule in newest_first if (value := getattr(rule, key)) is not None), None)
