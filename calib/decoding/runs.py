"""How a decoder is run for its Hessians and sensitivities: on passages of text, or on a program's recorded calls."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.collect.hessians import Reading, Runs, count_holding
from calib.data.dataset import Feed
from calib.decoding.interface import Interface
from calib.decoding.prepared import PreparedDecoder
from calib.folders.tokenizer import Tokens
from calib.graph.edit import Editor, tidy
from calib.graph.matrices import MatrixGraph
from calib.graph.walk import attribute, constant, input_of, op_of, operand
from calib.prepare.normalize import forget_inner_shapes

_DECODING_STEPS = 2
# Most of a decoder's calls hold one token. A Hessian of a few dozen tokens costs hardly more than that of one.
_CALLS_AT_ONCE = 32
# Several short passages tell more than one long one, and attention still has some text to look back on.
_PROBE_TOKENS = 192
# A call reads all the weights however short it is.
_MOST_PROBES = 8


def text_runs(decoder: PreparedDecoder, passages: Sequence[Feed], probed_tokens: int) -> Runs:
    interface, texts = decoder.interface, [passage["input_ids"] for passage in passages]
    starts = [text[:_PROBE_TOKENS] for text in texts]
    starts = starts[: count_holding(probed_tokens, map(len, starts))]
    return Runs(
        _measuring_copy(decoder, caches=True),
        [_reading(interface, text) for text in texts],
        sum(map(len, texts)),
        [interface.feed(start[None]) | interface.blank_caches() for start in starts],
        interface.logits,
        {cache.past: cache.present for cache in interface.caches},
    )


def recorded_runs(decoder: PreparedDecoder, calls: Sequence[Feed], probed_tokens: int) -> Runs:
    """Each call brings its own caches. The probes are the ends of the longest prompts."""
    interface, size = decoder.interface, _CALLS_AT_ONCE if decoder.interface.caches else 1
    readings = [[*map(dict, calls[start : start + size])] for start in range(0, len(calls), size)]
    tokens = sum(map(interface.token_count, calls))
    longest = sorted((call[interface.tokens][:1] for call in calls), key=lambda given: -given.shape[1])
    ends = [given[:, -_PROBE_TOKENS:] for given in longest[:_MOST_PROBES]]
    ends = ends[: count_holding(probed_tokens, (end.shape[1] for end in ends))]
    probes = [
        interface.feed(np.zeros(end.shape[:2], np.int64)) | interface.blank_caches() | {interface.tokens: end}
        for end in ends
    ]
    return Runs(_measuring_copy(decoder, caches=False), readings, tokens, probes, interface.logits)


def _reading(interface: Interface, text: Tokens) -> Reading:
    """A prompt, and then decoding steps. A step gets blank caches of the right size, which each stage then fills."""
    steps = _DECODING_STEPS if interface.caches else 0
    ends = range(len(text) - steps, len(text) + 1)
    return [
        interface.feed(text[None, start:end], start) | interface.blank_caches(1, start)
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def _measuring_copy(decoder: PreparedDecoder, *, caches: bool) -> MatrixGraph:
    """The head sees every token in it. Its outputs are the logits, and the caches if they are asked for."""
    copy = decoder.giving({decoder.interface.logits, *(cache.present for cache in decoder.interface.caches if caches)})
    model = copy.model
    head = next(node for node in model.graph if node.name == decoder.matrices[-1].name)
    if (tokens := _before_last_token(operand(head, 0))) is not None:
        editor = Editor(model)
        editor.hand_over(operand(head, 0), editor.op(model.graph, "Identity", tokens))
    tidy(model)
    forget_inner_shapes(model)
    for value in model.graph.outputs:
        value.shape = None
    return copy


def _before_last_token(value: ir.Value) -> ir.Value | None:
    """The x of x[:, -1:]."""
    node = value.producer()
    node = operand(node, 0).producer() if node and op_of(node) == "Unsqueeze" else node
    if node is None or op_of(node) not in ("Gather", "Slice"):
        return None
    start, axis = constant(node.inputs[1]), attribute(node, "axis", constant(input_of(node, 3)))
    is_last = start is not None and start.ravel().tolist() == [-1] and np.ravel(axis).tolist() == [1]
    return node.inputs[0] if is_last else None
