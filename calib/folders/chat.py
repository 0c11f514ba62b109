"""Conversations as the text that a chat model was trained on."""

import contextlib
import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from calib.data.source import read_text
from calib.errors import InputError
from calib.folders.layout import read_json

# Some templates write today's date. A fixed one gives the same tokens on any day.
_TODAY = date(2025, 1, 1)
# Far above any conversation, and far below what would exhaust memory.
_MOST_CHARACTERS = 50_000_000
_MOST_POWER = 64
# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
# The names that transformers takes for a message's reasoning. Templates read the first two.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning", "reasoning_text")

Message = dict[str, Any]


def messages_of(subject: str, row: Any) -> list[Message]:
    """A conversation in OpenAI's form or ShareGPT's, as templates expect it. Empty if `row` is no conversation."""
    turns = next((row[k] for k in ("messages", "conversations") if k in row), None) if isinstance(row, dict) else row
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return []
    return [_message(subject, turn) for turn in turns]


def _message(subject: str, turn: Message) -> Message:
    # A table saved as JSON gives every message every field, as null, and templates only ask whether a field is there.
    message = {key: value for key, value in turn.items() if value is not None}
    if "from" in message:
        speaker = message.pop("from")
        message |= {"role": _SPEAKERS.get(str(speaker), speaker), "content": message.pop("value", None)}
    content, calls = message.get("content"), message.get("tool_calls")
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if not isinstance(message.get("role"), str) or (content is None and not calls and reasoning is None):
        raise InputError(subject, 'has a message without a "role" and a "content"', "Add them, or pass --skip-bad.")
    parts = [content] if isinstance(content, dict) else content
    # A tool may answer with any JSON, which its template writes out.
    if isinstance(parts, list) and (message["role"] != "tool" or all(map(_text_of, parts))):
        content, thoughts = _joined(subject, parts)
        reasoning = reasoning or thoughts or None
    message["content"] = "" if content is None else content
    if reasoning is not None:
        message |= dict.fromkeys(_REASONING[:2], reasoning)
    if isinstance(calls, list):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message


def _joined(subject: str, parts: list[Any]) -> tuple[str, str]:
    """What is said and what is thought, each joined with spaces as `transformers serve` does."""
    said, thought = list[str](), list[str]()
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        text = part if isinstance(part, str) else _text_of(part)
        if text is None:
            cause = f"has a part that holds no text (of the type {str(kind)[:40]!r}), and the model reads only text"
            raise InputError(subject, cause, "Remove that part, or pass --skip-bad.")
        (thought if kind in _REASONING_PARTS else said).append(text)
    return " ".join(said), " ".join(thought)


def _text_of(part: Any) -> str | None:
    if not isinstance(part, dict) or (kind := part.get("type", "text")) not in _TEXT_PARTS + _REASONING_PARTS:
        return None
    return next((part[key] for key in ("text", kind) if isinstance(part.get(key), str)), None)


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's form has a call's arguments as JSON in a string, and templates expect a table."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(call["function"])}
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        return call | {"arguments": json.loads(call["arguments"])}
    return call


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a downloaded model, so it may reach no Python object and build nothing huge."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        if sizes[0] * sizes[1] > _MOST_CHARACTERS or (operator == "**" and sizes[1] > _MOST_POWER):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """The template in a folder, run with the functions and variables that transformers gives it."""

    def __init__(self, root: Path) -> None:
        settings = read_json(root / "tokenizer_config.json")
        self._path, source = _find(root, settings)
        marks = read_json(root / "special_tokens_map.json") | settings
        marks = {name: mark.get("content") if isinstance(mark, dict) else mark for name, mark in marks.items()}
        self._marks = {name: mark for name, mark in marks.items() if name.endswith("_token") and isinstance(mark, str)}
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: _TODAY.strftime(pattern)}
        try:
            self._template = sandbox.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except jinja2.TemplateError as error:
            raise InputError(self._path, f"the chat template is damaged ({error})", "Download it again.") from error

    def render(self, name: str, messages: list[Message], tools: Any = None, *, open_turn: bool = False) -> str:
        """With `open_turn`, the text ends where the assistant is to speak."""
        return self._run(name, _in_parts(messages) if self._needs_parts else messages, tools, open_turn)

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some models that also see pictures write nothing for a plain string."""
        said = "Is this written?"

        def writes(messages: list[Message]) -> bool:
            with contextlib.suppress(InputError):
                return said in self._run("", messages, None, open_turn=True)
            return False

        probe = [{"role": "user", "content": said}]
        return not writes(probe) and writes(_in_parts(probe))

    def _run(self, name: str, messages: list[Message], tools: Any, open_turn: bool) -> str:
        pieces, length = [], 0
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": open_turn}
        try:
            for piece in self._template.generate(self._marks | variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS:
                    raise SecurityError("it writes too much")
        except (SecurityError, OverflowError, RecursionError) as error:
            cause = f"the chat template does something that no template may ({error})"
            raise InputError(self._path, cause, "Replace it, or give running text.") from error
        except Exception as error:  # a template can fail in any way that Python can
            cause = f"the model's chat template refuses this conversation ({error})"
            raise InputError(name, cause, "Correct it, or go on without it with --skip-bad.") from error
        return "".join(pieces)


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _find(root: Path, settings: Mapping[str, Any]) -> tuple[Path, str]:
    if (path := root / "chat_template.jinja").is_file():
        return path, read_text(path)
    for name, table in (("tokenizer_config.json", settings), ("chat_template.json", None)):
        source = (read_json(root / name) if table is None else table).get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        if isinstance(source, str):
            return root / name, source
    fix = "Add the model's chat_template.jinja, or give running text."
    raise InputError(root, "the data holds conversations, but the model has no chat template", fix)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
