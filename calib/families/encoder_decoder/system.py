"""Running an encoder and a decoder together, a token at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.runner import Runner
from calib.data.dataset import Sample
from calib.decoding.interface import Interface, Values, read_interface
from calib.errors import InputError
from calib.families.encoder_decoder.generation import GENERATION_CONFIG, Generation
from calib.families.encoder_decoder.graphs import EXPORT, Graphs
from calib.folders.layout import ModelFolder
from calib.graph.walk import name_of
from calib.numerics.weights import Floats

# A decoder's input, and the names that the encoder may have for it.
_FROM_ENCODER = {
    "encoder_hidden_states": ("last_hidden_state", "encoder_hidden_states"),
    "encoder_attention_mask": ("encoder_attention_mask", "attention_mask"),
}
# Such a cache holds the encoder's keys or values. The first step fills it for all others.
_CROSS_CACHE = ".encoder."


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
    calls: list[tuple[Runner, Sample]] | None = None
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
            scores = self._scores(sample.name, encoded, read, caches)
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

    def close(self) -> None:
        for runner in self.runners:
            runner.close()

    def _prompt(self, name: str, encoded: Values) -> list[int]:
        prompt: list[int] = []
        for token in self.generation.prompt:
            if token is None:
                scores = self._scores(name, encoded, prompt, {})
                languages = self._known(list(self.generation.languages), scores)
                token = languages[int(scores[languages].argmax())]
            prompt.append(token)
        return prompt

    def _scores(self, name: str, encoded: Values, read: list[int], caches: Values) -> Floats:
        """The logits after the last token. `caches` hold all earlier ones, or are empty, and are brought up to date."""
        before, index = (len(read) - 1, -1) if caches else (0, 0)
        interface, sources = self.wirings[index].interface, self.wirings[index].from_encoder
        feed = interface.feed(np.array([read[before:]]), before) | (caches or interface.blank_caches())
        feed |= {own: encoded[source] for own, source in sources.items()}
        outputs = self._run(self.decoders[index], Sample(name, feed))
        filled = self.wirings[-1].interface.filled_caches(outputs)
        caches |= {cache: array for cache, array in filled.items() if not (before and _CROSS_CACHE in cache)}
        logits = outputs[interface.logits]
        return np.array(logits.reshape(-1, logits.shape[-1])[-1], np.float32)

    def _run(self, runner: Runner, sample: Sample) -> Values:
        if self.calls is not None:
            self.calls.append((runner, sample))
        return runner(sample)

    def _known(self, tokens: list[int], scores: Floats) -> list[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < len(scores):
            cause = f"it has {len(scores):,} tokens, but {GENERATION_CONFIG} names others"
            raise InputError(self.decoders[0].shown_path, cause, "Use the model's own configs.")
        return tokens
