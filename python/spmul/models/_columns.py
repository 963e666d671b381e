"""Finds the text in a data set's rows: prose, a conversation, or an instruction and its answer."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spmul._core.errors import ArgumentError, FormatError

Row = Mapping[str, Any]
Message = dict[str, Any]
Sample = str | list[Message]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROSE = ("text", "content")
_INSTRUCTIONS = ("instruction", "prompt", "question", "problem", "query", "input", "inputs")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer", "solution", "chosen", "target", "targets", "outputs")
_SYSTEM_PROMPTS = ("system", "system_prompt")
# ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_METADATA_NAME = re.compile(r"(?i)(.*[_ ])?(u?u?id|idx|index|url|label|category|date|time|timestamp|source|author)s?")
# Two words, or a run of a script that writes no spaces. An id, a number or an address has neither.
_WORDS = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[^\x00-\x7f]{4}")


@dataclass(frozen=True)
class Columns:
    """The columns to read. `answer` answers what the others ask; without one, they are joined as they are."""

    names: tuple[str, ...]
    answer: str | None = None
    system: str | None = None

    def __str__(self) -> str:
        names = [repr(name) for name in (self.system, *self.names, self.answer) if name is not None]
        return f"column{'s' * (len(names) > 1)} {', '.join(names)}"

    def sample(self, row: Row) -> Sample:
        if all(row.get(name) is None for name in self.names):
            known = {*self.names, self.answer, self.system}
            if others := [name for name, value in row.items() if name not in known and _holds_text(name, value)]:
                raise FormatError(f"it has its text in {others[0]!r}, but the first rows have theirs in {self}")
        parts = [part for name in self.names if (part := _cell(row, name))]
        prose = "\n\n".join(part for part in parts if isinstance(part, str))
        turns = [turn for part in parts if not isinstance(part, str) for turn in part]
        if not parts or (not turns and self.answer is None):
            return prose
        system, answer = _turns("system", _cell(row, self.system)), _turns("assistant", _cell(row, self.answer))
        asked = _turns("user", prose) + turns
        # A data set of preferences often repeats the prompt at the start of each answer.
        return system + (answer if answer[: len(asked)] == asked else asked + answer)


def choose_columns(rows: Sequence[Row], asked: Sequence[str]) -> Columns:
    """The columns that were asked for, or else those that hold the text of these first rows."""
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            is_text = len(value) if _is_text(value) else _is_short_answer(name, value)
            cells.setdefault(name, []).extend([value] if is_text else [])
    known = ", ".join(map(repr, cells))
    for name in asked:
        if not cells.get(name):
            trouble = "holds no text" if name in cells else "is not there"
            raise ArgumentError(f"the column {name!r} {trouble}; expected --column to name text among {known}")
    filled = {str(name).strip().lower(): name for name, values in cells.items() if values and name in (asked or cells)}

    def first(choices: Sequence[str]) -> str | None:
        return next((filled[choice] for choice in choices if choice in filled), None)

    instruction, answer, system = first(_INSTRUCTIONS), first(_ANSWERS), first(_SYSTEM_PROMPTS)
    if asked:
        is_exchange = len(asked) > 1 and answer == asked[-1]
        return Columns(tuple(asked[:-1]), answer) if is_exchange else Columns(tuple(asked))
    likely = [name for name in filled.values() if not _METADATA_NAME.fullmatch(str(name)) and _has_words(cells[name])]
    if (turns := first(_CONVERSATIONS)) in likely and turns:
        sample = _cell({turns: cells[turns][0]}, turns)
        is_unanswered = not isinstance(sample, str) and sample[-1]["role"] == "user"
        return Columns((turns,), answer if is_unanswered else None, system)
    if (prose := first(_PROSE)) and (prose in likely or not likely):
        return Columns((prose,))
    if instruction and answer:
        context = next((name for name in cells if str(name).strip().lower() in _CONTEXTS), instruction)  # Often empty.
        return Columns(tuple(dict.fromkeys([instruction, context])), answer, system)
    if len(likely) != 1:
        trouble = f"any of {', '.join(map(repr, likely))} may be the text" if likely else f"none of {known} is prose"
        raise ArgumentError(f"{trouble}; name the column with --column (in Python, column=)")
    return Columns((likely[0],))


def names_text(name: str) -> bool:
    return name.strip().lower() in (*_CONVERSATIONS, *_PROSE, *_INSTRUCTIONS)


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def as_sample(value: object) -> Sample:
    """Text as it is, and a conversation in the form that chat templates take."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and all(map(is_message, value)):
        return [_message(message) for message in value]
    raise FormatError(f"it holds {value!r:.60}; expected text, or a list of messages with a role and a content")


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and all(map(is_message, value)))


def _holds_text(name: str, value: object) -> bool:
    return names_text(str(name)) and _is_text(value) and bool(value)


def _is_short_answer(name: str, value: object) -> bool:
    """A table's reader turns these into numbers or dates."""
    return str(name).strip().lower() in _ANSWERS and isinstance(value, int | float | datetime.date)


def _has_words(values: Sequence[Any]) -> bool:
    return 2 * sum(not isinstance(value, str) or bool(_WORDS.search(value[:200])) for value in values) >= len(values)


def _cell(row: Row, name: str | None) -> Sample:
    value = None if name is None else row.get(name)
    if value is None or value != value:  # pandas marks an empty cell with NaN.
        return ""
    if _is_short_answer(name or "", value):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value):
        try:  # A CSV file can hold a conversation only as JSON.
            value = json.loads(value)
        except ValueError as error:
            raise FormatError(f"its {name!r} looks like a conversation, but is not JSON: {error}") from None
    return str(value) if isinstance(value, int | float) else as_sample(value)


def _turns(role: str, sample: Sample) -> list[Message]:
    return [{"role": role, "content": sample}] if sample and isinstance(sample, str) else list(sample or [])


def _message(given: Row) -> Message:
    # Arrow gives every message the keys of all the others, and a template may only test for a key.
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("from", message.get("role"))).lower()
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list):  # Parts, of which some may be images.
        content = "".join(part.get("text") or "" if isinstance(part, Mapping) else str(part) for part in content)
    if not given.keys() & {"content", "value", "tool_calls"}:
        raise FormatError(f"it has a message with the keys {', '.join(given)}; expected a role and a content")
    return message | {"role": _ROLES.get(role, role), "content": str(content)}
