"""From text files and conversations to the passages that a language model reads."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calib.collect.hessians import count_holding
from calib.data.dataset import Dataset, Sample
from calib.data.options import DataOptions
from calib.data.readers.folders import natural
from calib.data.source import counted, read_text
from calib.errors import InputError, check_exists
from calib.folders.chat import ChatTemplate, messages_of
from calib.folders.layout import ModelFolder
from calib.folders.tokenizer import Tokenizer, Tokens

# llama-perplexity's default, so that the figures compare.
DEFAULT_CONTEXT = 512
LEAST_TOKENS = 8
# About a million tokens, which is sixty times what calibration reads.
_MOST_CHARACTERS = 4_000_000
# A longer text is read in this many pieces, each some twenty passages long.
_PIECES = 100
_TEXT, _LINES = (".txt", ".md", ".raw", ".text"), (".jsonl", ".ndjson")
_FORMATS = 'Give running text (.txt), or JSON Lines (.jsonl) with {"messages": [...]} or {"text": "..."} on each line.'


@dataclass(frozen=True, eq=False)
class Passage(Sample):
    """At most a context's length of tokens: a chunk of running text, or a conversation."""

    prompt: int = 0
    """How many tokens lead up to a good place for the model to go on from."""

    @classmethod
    def of(cls, name: str, tokens: Tokens, prompt: int) -> "Passage":
        return cls(name, {"input_ids": tokens}, prompt=prompt)

    @property
    def tokens(self) -> Tokens:
        return self.feed["input_ids"]

    @property
    def first_scored(self) -> int:
        """Only the second half is scored, where each token has some context."""
        return len(self.tokens) // 2


def context_length(folder: ModelFolder, options: DataOptions) -> int:
    most = folder.setting("context_length", "max_position_embeddings", "n_positions")
    most = most if isinstance(most, int) and most >= LEAST_TOKENS else None
    if options.max_length is None:
        return min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT)
    if not LEAST_TOKENS <= options.max_length <= (most or options.max_length):
        fix = f"Give {LEAST_TOKENS} to {most:,}." if most else f"Give {LEAST_TOKENS} or more."
        raise InputError("--max-length", f"this model cannot be measured on {options.max_length:,} tokens", fix)
    return options.max_length


class PassageReader:
    def __init__(self, folder: ModelFolder, options: DataOptions) -> None:
        if options.limit is not None and options.limit < 0:
            raise InputError("--limit", f"{options.limit} is not a number of passages", "Give 1 or more, or 0 for all.")
        self.tokenizer, self.context = Tokenizer(folder, options.tokenizer), context_length(folder, options)
        self.warnings: list[str] = []
        self._folder, self._options = folder, options

    def read(self, data: object, least: int = 1) -> list[Passage]:
        """All passages, with the files taking turns so that any first few are from many files."""
        if not isinstance(data, str | Path):
            raise InputError("--data", "a language model needs the path of a text", _FORMATS)
        root = Path(data)
        files, running, groups = _files(root), list[tuple[str, Tokens]](), list[list[Passage]]()
        for file in files:
            name = file.relative_to(root).as_posix() if file != root else file.name
            text, chats = self._lines(file, name) if file.suffix.lower() in _LINES else (read_text(file), [])
            running.append((name, self._encoded(name, text)))
            groups.append(chats)
        # Files that are shorter than a chunk are read one after another.
        short = [tokens for _, tokens in running if len(tokens) < self.context]
        running = [*running, (root.name, np.concatenate(short))] if len(short) > 1 else running
        groups += [list(self._chunks(name, tokens)) for name, tokens in running]
        passages = [passage for turn in itertools.zip_longest(*groups) for passage in turn if passage]
        if len(passages) < least:
            raise self._too_short(root, passages, max(len(tokens) for _, tokens in running), least)
        return passages

    def dataset(self, passages: list[Passage]) -> Dataset:
        return Dataset([passage.name for passage in passages], passages.__getitem__, warnings=self.warnings)

    def _encoded(self, name: str, text: str) -> Tokens:
        wanted = self._options.limit
        most = len(text) if wanted == 0 else max(_MOST_CHARACTERS, 16 * (wanted or 0) * self.context)
        if len(text) > most:
            self.warnings.append(f"Read {most:,} characters from across {name}. Pass --limit 0 to read it all.")
            length = most // _PIECES
            starts = np.linspace(0, len(text) - length, _PIECES, dtype=np.int64).tolist()
            text = "\n".join(text[start : start + length] for start in starts)
        return self.tokenizer.encode(text) if text.strip() else np.zeros(0, np.int64)

    def _chunks(self, name: str, tokens: Tokens) -> Iterator[Passage]:
        start = self.tokenizer.start
        for number, first in enumerate(range(0, len(tokens) - self.context + 1, self.context), 1):
            chunk = np.concatenate([start, tokens[first + len(start) : first + self.context]])
            yield Passage.of(f"{name}, chunk {number}", chunk, min(48, self.context // 2))

    def _lines(self, file: Path, name: str) -> tuple[str, list[Passage]]:
        """The running text and the conversations in a JSON Lines file."""
        lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()]
        texts, chats, skipped = [], [], []
        for number, line in self._within_reach(name, lines):
            subject = f"{file}:{number}"
            try:
                row = _row(subject, line)
                if isinstance(row, dict) and isinstance(row.get("text"), str) and "messages" not in row:
                    texts.append(row["text"])
                else:
                    chats.append(self._conversation(subject, f"{name}:{number}", row))
            except InputError as error:
                if not self._options.skip_bad or error.subject != subject:
                    raise
                skipped.append(error)
        if skipped:
            first = f"{skipped[0].subject}, which {skipped[0].cause}"
            self.warnings.append(f"Skipped {counted(len(skipped), 'bad line')}, such as {first}.")
        if cut := sum(len(chat.tokens) == self.context for chat in chats):
            self.warnings.append(f"Cut {counted(cut, 'conversation')} at {self.context:,} tokens. See --max-length.")
        return "\n\n".join(texts), chats

    def _within_reach(self, name: str, lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
        share = _MOST_CHARACTERS / max(1, sum(len(line) for _, line in lines))
        count = max(int(share * len(lines)), 2 * (self._options.limit or 1))
        if count >= len(lines) or self._options.limit == 0:
            return lines
        self.warnings.append(f"Read {count:,} lines from across {name}. Pass --limit 0 to read them all.")
        return [lines[index * len(lines) // count] for index in range(count)]

    def _conversation(self, subject: str, name: str, row: Any) -> Passage:
        messages, tools = messages_of(subject, row), row.get("tools") if isinstance(row, dict) else None
        if not messages:
            raise InputError(subject, "is neither a conversation nor a text", _FORMATS)
        asked = next((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
        tokens, question = (
            self.tokenizer.encode(self._template.render(subject, part, tools, open_turn=is_open), special=False)
            for part, is_open in ((messages, messages[-1]["role"] == "user"), (messages[:asked], True))
        )
        if len(tokens) < LEAST_TOKENS:
            raise InputError(subject, f"has only {counted(len(tokens), 'token')}", "Remove it, or pass --skip-bad.")
        tokens = tokens[: self.context]
        return Passage.of(name, tokens, max(1, min(len(question), len(tokens), 3 * self.context // 4)))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder.root)

    def _too_short(self, root: Path, passages: list[Passage], tokens: int, least: int) -> InputError:
        if passages and tokens < self.context:
            return InputError(root, f"holds {counted(len(passages), 'conversation')}", f"Give at least {least}.")
        needed = f"{counted(least, 'chunk')} of {self.context:,}"
        cause = f"the text is too short: it has {counted(tokens, 'token')}, and calib needs at least {needed}"
        return InputError(root, cause, "Give more text, or a smaller --max-length.")


def passages_of(samples: Dataset) -> list[Passage]:
    return [sample for sample in samples if isinstance(sample, Passage)]


def within(passages: list[Passage], tokens: int) -> list[Passage]:
    """The first that hold `tokens` between them."""
    return passages[: count_holding(tokens, (len(passage.tokens) for passage in passages))]


def spread(passages: list[Passage], count: int) -> tuple[list[Passage], list[Passage]]:
    """So many at even steps from the first to the last, and the others."""
    chosen = set(np.linspace(0, len(passages) - 1, min(count, len(passages))).round().astype(int).tolist())
    return [passages[index] for index in sorted(chosen)], [p for index, p in enumerate(passages) if index not in chosen]


def shuffled(passages: list[Passage]) -> list[Passage]:
    return [passages[index] for index in np.random.default_rng(0).permutation(len(passages))]


def _files(root: Path) -> list[Path]:
    check_exists(root)
    found = root.rglob("*") if root.is_dir() else [root]
    files = [
        file
        for file in found
        if (file.suffix.lower() in _TEXT + _LINES or (file == root and not file.suffix))
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(root).parts)
    ]
    if not files:
        raise InputError(root, "holds no text that a language model can read", _FORMATS)
    return sorted(files, key=lambda file: natural(file.as_posix()))


def _row(subject: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        fix = "Write one JSON value on each line, or go on without this one with --skip-bad."
        raise InputError(subject, f"is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})", fix) from error
