"""Running an encoder and a decoder together, a token at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.runner import Runner
from calib.compare.timing import GraphCall
from calib.data.dataset import Sample
from calib.decoding.interface import Interface, Values, read_interface
from calib.errors import InputError
from calib.families.encoder_decoder.generation import GENERATION_CONFIG, Generation
from calib.families.encoder_decoder.graphs import EXPORT, Graphs
from calib.folders.layout import ModelFolder
from calib.folders.tokenizer import Tokens
from calib.graph.walk import name_of
from calib.numerics.weights import Floats

# A decoder's input, and the names that the encoder may have for it.
_FROM_ENCODER = {
    "encoder_hidden_states": ("last_hidden_state", "encoder_hidden_states"),
    "encoder_attention_mask": ("encoder_attention_mask", "attention_mask"),
}
# Such a cache holds the encoder's keys or values. The first step fills it for all others.
_CROSS_CACHE = ".encoder."
_FORCED, _IN_TEXT = "forced tokens", "steps in the text"


@dataclass(frozen=True)
class Wiring:
    """How one decoder graph is fed."""

    interface: Interface
    from_encoder: Mapping[str, str]
    """For some of its inputs, the encoder's input or output that they take."""


def read_wiring(folder: ModelFolder, graphs: Graphs, models: Mapping[Path, ir.Model]) -> list[Wiring]:
    """For each decoder. The one for later steps leaves out the caches that only the first fills."""
    encoder, wirings = models[graphs.encoder].graph, []
    offered = {name_of(value) for value in (*encoder.inputs, *encoder.outputs)}
    filled = [value for value in models[graphs.decoder].graph.outputs if _CROSS_CACHE in name_of(value)]
    for path in graphs.paths[1:]:
        graph, sources = models[path].graph, {}
        for name in (name for name in map(name_of, graph.inputs) if name in _FROM_ENCODER):
            if (source := next((one for one in _FROM_ENCODER[name] if one in offered), None)) is None:
                raise InputError(path, f"it takes {name}, which {graphs.encoder.name} does not have", EXPORT)
            sources[name] = source
        if path == graphs.decoder and "encoder_hidden_states" not in sources:
            raise InputError(path, "it does not take encoder_hidden_states, so it cannot start a text", EXPORT)
        own = ir.GraphView([v for v in graph.inputs if v.name not in sources], [*graph.outputs, *filled], nodes=[])
        wirings.append(Wiring(read_interface(folder, path, own), sources))  # type: ignore[arg-type]
    if filled and not wirings[-1].interface.caches:
        raise graphs.missing_cached()
    return wirings


@dataclass(frozen=True)
class Step:
    read: list[int]
    """The prompt, and the tokens so far."""
    scores: Floats
    """The logits of the next token, with minus infinity for those that are banned."""
    token: int | None
    """None if the logits are not valid."""


@dataclass(frozen=True)
class System:
    """It can be used from several threads, and sent to a worker."""

    encoder: Runner
    decoders: list[Runner]
    wirings: list[Wiring]
    generation: Generation
    calls: list[GraphCall] | None = None
    """If given, each run of a graph is added to it."""

    @property
    def runners(self) -> list[Runner]:
        return [self.encoder, *self.decoders]

    def steps(self, sample: Sample, following: Sequence[Step] = ()) -> Iterator[Step]:
        """The likeliest token, again and again. With `following`, it reads what another system wrote in those steps."""
        encoded, rules = sample.feed | self._run(self.encoder, sample), self.generation
        read, caches = [] if following else self._prompt(sample.name, encoded), Values()
        for count in range(len(following) or rules.most_tokens):
            read = following[count].read if following else read
            (scores,) = self._scores(sample.name, encoded, np.array([read]), caches)
            if not np.isfinite(scores).any() or not scores.max() < np.inf:
                yield Step(read, scores, None)
                return
            scores[self._known(rules.banned_after(count), scores)] = -np.inf
            token = int(scores.argmax())
            yield Step(read, scores, token)
            if token in rules.stops and not following:
                return
            read = [*read, token]

    def valid_steps(self, sample: Sample) -> Iterator[Step]:
        """For the float system, whose faults are the input's."""
        for step in self.steps(sample):
            if step.token is None:
                raise InputError(sample.name, "the float model gives NaN or infinity for it", "Check its values.")
            yield step

    def typical_calls(self, sample: Sample, steps: int) -> list[GraphCall]:
        """For a text of so many tokens: the encoder, the first step, and the middle step, which stands for the rest."""
        calls: list[GraphCall] = []
        deque(islice(replace(self, calls=calls).steps(sample), steps // 2 + 1), maxlen=0)
        starts = 1 + self.generation.prompt.count(None)  # picking a language is a first step too
        return [calls[0], replace(calls[starts], times=starts), *[replace(calls[-1], times=steps - 1)] * (steps > 1)]

    def with_own_tokens(self, sample: Sample, steps: int) -> Sample:
        """With what this system reads in so many steps, for `forced_logits`. A short text repeats its last token."""
        taken = list(islice(self.valid_steps(sample), steps))
        tokens = np.pad([taken[-1].read], [(0, 0), (0, steps - len(taken))], mode="edge")
        return Sample(sample.name, sample.feed | {_FORCED: tokens, _IN_TEXT: np.arange(steps)[None] < len(taken)})

    def forced_logits(self, sample: Sample) -> Floats:
        """[text, step, token], with zeros after a text's end."""
        feed, caches = dict(sample.feed), Values()
        tokens, in_text = feed.pop(_FORCED), feed.pop(_IN_TEXT)
        encoded, start = feed | self._run(self.encoder, Sample(sample.name, feed)), len(self.generation.prompt)
        ends = range(start, tokens.shape[1] + 1)
        logits = np.stack([self._scores(sample.name, encoded, tokens[:, :end], caches) for end in ends], axis=1)
        return np.where(in_text[..., None], logits, np.float32(0))

    def close(self) -> None:
        for runner in self.runners:
            runner.close()

    def _prompt(self, name: str, encoded: Values) -> list[int]:
        prompt: list[int] = []
        for token in self.generation.prompt:
            if token is None:
                (scores,) = self._scores(name, encoded, np.array([prompt]), {})
                languages = self._known(list(self.generation.languages), scores)
                token = languages[int(scores[languages].argmax())]
            prompt.append(token)
        return prompt

    def _scores(self, name: str, encoded: Values, read: Tokens, caches: Values) -> Floats:
        """The logits after each row's last token. `caches` are empty or hold all earlier ones, and are updated."""
        before, index = (read.shape[1] - 1, -1) if caches else (0, 0)
        interface, sources = self.wirings[index].interface, self.wirings[index].from_encoder
        feed = interface.feed(read[:, before:], before) | (caches or interface.blank_caches(len(read)))
        feed |= {own: encoded[source] for own, source in sources.items()}
        outputs = self._run(self.decoders[index], Sample(name, feed))
        filled = self.wirings[-1].interface.filled_caches(outputs)
        caches |= {cache: array for cache, array in filled.items() if not (before and _CROSS_CACHE in cache)}
        logits = outputs[interface.logits]
        return np.array(logits.reshape(len(read), -1, logits.shape[-1])[:, -1], np.float32)

    def _run(self, runner: Runner, sample: Sample) -> Values:
        if self.calls is not None:
            self.calls.append(GraphCall(runner, sample))
        return runner(sample)

    def _known(self, tokens: list[int], scores: Floats) -> list[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < len(scores):
            cause = f"it has {len(scores):,} tokens, but {GENERATION_CONFIG} names others"
            raise InputError(self.decoders[0].shown_path, cause, "Use the model's own configs.")
        return tokens
