"""Running a decoder: a prompt, then a token at a time."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calib.decoding.interface import Interface, Values
from calib.errors import InputError
from calib.folders.tokenizer import Tokens
from calib.numerics.weights import Floats
from calib.runtime.machine import CPU_PROVIDER
from calib.runtime.session import OnDemand, PackedModel, RuntimeRefusal, Session
from calib.runtime.stages import sharing_options


@dataclass
class Decoder:
    """A model that is loaded when it is first needed, also on a cluster's worker."""

    source: Path | PackedModel
    shown_path: Path
    interface: Interface
    provider: str = CPU_PROVIDER
    session: OnDemand[Session] = field(default_factory=OnDemand)
    threads: int = 1

    def load(self, profile_prefix: Path | None = None) -> Session:
        return self.session.get(lambda: self._load(profile_prefix))

    def _load(self, profile_prefix: Path | None) -> Session:
        options = sharing_options(self.threads)
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        try:
            return Session(self.source, options, self.provider)
        except RuntimeRefusal as error:
            raise error.of_model(self.shown_path) from error

    def run(self, feed: Values) -> Values:
        try:
            return self.load().run(feed)
        except RuntimeRefusal as error:
            fix = "Check that the tokenizer is the model's own, and that --max-length is within its context."
            raise InputError(self.shown_path, f"it fails on the text ({error})", fix) from error

    def scores(self, tokens: Tokens, first: int) -> Floats:
        """The logits after each token from position `first` on."""
        logits = Sequence(self).step(tokens)
        if len(logits) == len(tokens):
            return logits[first:]
        return self.stepped_scores(tokens, first)  # its head keeps only the last token

    def stepped_scores(self, tokens: Tokens, first: int) -> Floats:
        """The same, with each token after `first` as a decoding step of its own."""
        sequence = Sequence(self)
        return np.stack([sequence.step(part)[-1].copy() for part in np.split(tokens, range(first + 1, len(tokens)))])

    def continuation(self, prompt: Tokens, most: int, stops: Collection[int]) -> tuple[list[int], Floats]:
        """The likeliest token, again and again, and the logits that each was picked from."""
        sequence, tokens, logits = Sequence(self), list[int](), []
        while len(tokens) < most and not (tokens and tokens[-1] in stops):
            logits.append(sequence.step(np.array(tokens[-1:]) if tokens else prompt)[-1].copy())
            tokens.append(int(logits[-1].argmax()))
        return tokens, np.array(logits)


@dataclass
class Sequence:
    """One text, as far as a decoder has read it."""

    decoder: Decoder
    _read: Tokens = field(default_factory=lambda: np.zeros(0, np.int64))
    _caches: Values = field(default_factory=dict)

    def step(self, tokens: Tokens) -> Floats:
        """The logits after each of the tokens, or after the last one if the model gives no more."""
        interface, before = self.decoder.interface, len(self._read)
        self._read = np.concatenate([self._read, tokens])
        feed = interface.feed(tokens[None], before) if interface.caches else interface.feed(self._read[None])
        outputs = self.decoder.run(feed | (self._caches or interface.blank_caches()))
        self._caches = interface.filled_caches(outputs)
        logits = outputs[interface.logits]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-len(tokens) :], np.float32)
