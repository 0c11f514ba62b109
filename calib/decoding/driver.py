"""Running a decoder: a prompt, then a token at a time."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calib.compare.runner import Runner
from calib.compare.timing import GraphCall
from calib.data.dataset import Sample
from calib.decoding.interface import Interface, Values
from calib.errors import InputError
from calib.folders.tokenizer import Tokens
from calib.numerics.weights import Floats
from calib.prepare.prepared import same_values

_TEXT = "the text"


@dataclass(frozen=True)
class Decoder:
    runner: Runner
    interface: Interface

    @classmethod
    def of(cls, path: Path, shown_path: Path, interface: Interface, provider: str) -> "Decoder":
        return cls(Runner(path, shown_path, provider, shares_arena=True), interface)

    @property
    def shown_path(self) -> Path:
        return self.runner.shown_path

    def run(self, feed: Values) -> Values:
        try:
            return self.runner(Sample(_TEXT, feed))
        except InputError as error:
            if error.subject != _TEXT:
                raise
            fix = "Check that the tokenizer is the model's own, and that --max-length is within its context."
            raise InputError(self.shown_path, f"it fails on the text ({error.__cause__})", fix) from error

    def scores(self, tokens: Tokens, first: int) -> Floats:
        """The logits after each token from position `first` on."""
        logits = TextSoFar(self).step(tokens)
        if len(logits) == len(tokens):
            return logits[first:]
        return self.stepped_scores(tokens, first)  # its head keeps only the last token

    def stepped_scores(self, tokens: Tokens, first: int) -> Floats:
        """The same, with each token after `first` as a decoding step of its own. It also takes rows of texts."""
        text, parts = TextSoFar(self), np.split(tokens, range(first + 1, tokens.shape[-1]), axis=-1)
        return np.stack([text.step(part)[..., -1, :].copy() for part in parts], axis=-2)

    def takes_batches(self, tokens: Tokens) -> bool:
        """Whether rows of texts give what each gives alone, in a prompt and in a step."""
        rows, last = np.stack([tokens, tokens[::-1]]), len(tokens) - 1
        try:
            together = self.stepped_scores(rows, last - 1)
        except (InputError, ValueError):  # it refuses them, or gives one text's logits
            return False
        return same_values(np.stack([self.stepped_scores(row, last - 1) for row in rows]), together)


@dataclass(frozen=True)
class Continuation:
    tokens: list[int]
    logits: list[Floats]
    """Those that each token was picked from."""

    def has_ended(self, stops: Collection[int]) -> bool:
        return bool(self.tokens) and self.tokens[-1] in stops


@dataclass
class TextSoFar:
    """One text, or rows of texts, as far as a decoder has read. A copy goes on by itself."""

    decoder: Decoder
    _read: tuple[Tokens, ...] = ()
    _caches: Values = field(default_factory=dict)

    def call(self, tokens: Tokens) -> GraphCall:
        """The call that would read these next."""
        interface, rows = self.decoder.interface, np.atleast_2d(tokens)
        before = sum(part.shape[1] for part in self._read)
        feed = interface.feed(rows, before) if interface.caches else interface.feed(np.hstack([*self._read, rows]))
        return GraphCall(self.decoder.runner, Sample(_TEXT, feed | (self._caches or interface.blank_caches(len(rows)))))

    def step(self, tokens: Tokens) -> Floats:
        """The logits after each of the tokens, or after the last one if the model gives no more."""
        interface, outputs = self.decoder.interface, self.decoder.run(self.call(tokens).sample.feed)
        self._read += (np.atleast_2d(tokens),)
        self._caches, logits = interface.filled_caches(outputs), outputs[interface.logits]
        by_text = logits.reshape(*tokens.shape[:-1], -1, logits.shape[-1])
        return np.asarray(by_text[..., -tokens.shape[-1] :, :], np.float32)

    def continued(self, rows: Tokens, most: int, stops: Collection[int]) -> list[Continuation]:
        """It reads the rows of tokens, and then the likeliest token of each, again and again."""
        written = [Continuation([], []) for _ in rows]
        for _ in range(most):
            logits = self.step(rows)[:, -1].copy()
            rows = logits.argmax(1)[:, None]
            for text, token, scores in zip(written, rows.ravel().tolist(), logits, strict=True):
                if not text.has_ended(stops):
                    text.tokens.append(token)
                    text.logits.append(scores)
            if all(text.has_ended(stops) for text in written):
                break
        return written
