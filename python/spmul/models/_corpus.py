"""Reads text as people keep it: in a file, a table, a data set on the hub, or a Python list."""

from __future__ import annotations

import contextlib
import csv
import glob
import gzip
import io
import itertools
import json
import logging
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spmul._core.errors import ArgumentError, Error, FormatError
from spmul._core.extras import require
from spmul.models._columns import Message, as_sample, choose_columns, is_message, names_text
from spmul.models._prompts import chat_text
from spmul.models._source import Source

Text = Source | Iterable[Any]
"""A file, a folder, the data set `NAME[:CONFIG[:SPLIT]]`, or rows in memory: strings, conversations or dicts."""
Column = str | Sequence[str] | None

_log = logging.getLogger(__name__)

_TABLES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_FILE_SUFFIXES = (".txt", ".raw", ".md", *_TABLES, *_COMPRESSED)
_GZIP_MAGIC = b"\x1f\x8b"
# A data set may be endless. This many characters for each token wanted leave room to spread the samples.
_CHARACTERS_PER_TOKEN = 64
_WHOLE_DATA_SET_TOKENS = 1 << 18
_ROWS_TO_CHOOSE_BY = 100
_LONGEST_NAME = 255


@dataclass(frozen=True)
class Corpus:
    """Text that is ready for a tokenizer."""

    documents: list[str] = field(default_factory=list)
    """Prose, without a last line end: a text file's lines, or a data set's rows."""
    conversations: list[str] = field(default_factory=list)
    """As the chat template lays them out, special tokens included."""


def read_text(source: Text, tokenizer: Any, *, split: str, tokens: int | None, column: Column = None) -> Corpus:
    """Reads `source`, and logs what it found. Of a long data set it reads the start, with ample room for `tokens`.

    `split` is used if a data set has several, and `source` names none.
    """
    columns = [column] if isinstance(column, str) else list(column or ())
    name, rows = _rows(source, split)
    limit: float = (tokens or _WHOLE_DATA_SET_TOKENS) * _CHARACTERS_PER_TOKEN
    is_local = isinstance(source, str | os.PathLike) and Path(source).expanduser().exists()
    if (is_local and isinstance(rows, list)) or (tokens is None and (is_local or isinstance(rows, Sized))):
        limit = math.inf
    rest = _checked(rows, name)
    first = list(itertools.islice(rest, _ROWS_TO_CHOOSE_BY))
    if first and all(map(is_message, first)):  # One conversation, with a message in each row.
        first = [[*first, *rest]]
    records = [row for row in first if isinstance(row, Mapping)]
    if columns and first and not records:
        raise ArgumentError(f"column is {column!r}, but {name} is plain text; expected no --column")
    try:
        chosen = choose_columns(records, columns) if records else None
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None

    corpus, count, empty = Corpus(), 0, 0
    for count, row in enumerate(itertools.chain(first, rest), 1):
        try:
            sample = chosen.sample(row) if chosen and isinstance(row, Mapping) else as_sample(row or "")
            is_chat = bool(sample and not isinstance(sample, str) and tokenizer.chat_template)
            words = sample if isinstance(sample, str) else _laid_out(sample, tokenizer)
        except FormatError as error:
            raise FormatError(f"{name}, row {count}: {error}") from None
        corpus.conversations.append(words) if is_chat else corpus.documents.append(words.removesuffix("\n"))
        empty += not words.strip()
        if (limit := limit - len(words) - 1) <= 0:
            break
    if empty == count:
        raise ArgumentError(f"{name} is empty; expected text")
    kind = "conversations" if corpus.conversations else "rows" if chosen or not is_local else "lines"
    start = next(words for words in (*corpus.conversations, *corpus.documents) if words.strip())
    amount = f"{'the first ' * (limit <= 0)}{count - empty:,} {kind}"
    _log.info(f"Read {amount} of {name}{f' ({chosen})' if chosen else ''}, starting {start.strip()[:80]!r}.")
    return corpus


def _laid_out(messages: list[Message], tokenizer: Any) -> str:
    """Without a chat template, each turn is a line."""
    if not (messages and tokenizer.chat_template):
        return "\n".join(message["content"] for message in messages)
    return chat_text(tokenizer, messages)


def _checked(rows: Iterable[Any], name: str) -> Iterator[Any]:
    """A stream reads as it goes, and raises its own, its parsers' and its HTTP client's classes."""
    try:
        for row in rows:  # pandas and Arrow give a cell's list as an array.
            yield {key: _plain(cell) for key, cell in row.items()} if isinstance(row, Mapping) else _plain(row)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"cannot read {name}: {error}") from error


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _rows(source: Text, split: str) -> tuple[str, Iterable[Any]]:
    """What to call the source, and its rows."""
    if not isinstance(source, str | os.PathLike):
        return _rows_in_memory(source, split)
    if "\n" in str(source) or max(map(len, os.fsencode(source).split(b"/"))) > _LONGEST_NAME:
        raise ArgumentError(f"text is {str(source)[:60]!r}, which is no file's name; give the text itself in a list")
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        suffix = Path(path.stem if path.suffix.lower() in _COMPRESSED else path.name).suffix.lower()
        return str(source), _table(path, _TABLES[suffix]) if suffix in _TABLES else _lines(path)
    is_path = path.suffix.lower() in _FILE_SUFFIXES or str(source).startswith(("/", ".", "~"))
    if (is_path or " " in str(source)) and not path.is_dir():
        raise ArgumentError(f"text is {path}, which does not exist; expected a file, a data set or a list")
    return _data_set(str(path) if path.is_dir() else str(source), split)


def _rows_in_memory(source: Any, split: str) -> tuple[str, Iterable[Any]]:
    name = f"the {type(source).__name__}"
    if isinstance(source, Mapping):
        split = _split(source, split, name)
        return f"{name}'s {split!r}", _rows_in_memory(source[split], split)[1]
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise ArgumentError(f"text holds {source!r:.60}; expected a file, a data set, or a list of texts")
    if hasattr(source, "with_format"):
        return name, source.with_format(None)
    if hasattr(source, "iterrows"):  # A DataFrame iterates over its columns' names.
        return name, source.to_dict("records")  # type: ignore[attr-defined]
    is_list = isinstance(source, list | tuple) and source
    if is_list and all(isinstance(each, str | os.PathLike) and os.path.isfile(each) for each in source):  # noqa: PTH113
        raise ArgumentError("text is a list of files; expected one file, their folder, or a list of their texts")
    return name, source


def _split(splits: Mapping[str, Any], wanted: str, name: str) -> str:
    if wanted not in splits and len(splits) != 1:
        raise ArgumentError(f"{name} has no split {wanted!r}; name one of {', '.join(map(repr, splits))}")
    return wanted if wanted in splits else next(iter(splits))


def _decoded(path: Path) -> str:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
        words = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} is not UTF-8 text, plain or gzipped: {error}") from None
    if "\0" in words:
        raise FormatError(f"{path} is not UTF-8 text: it holds null bytes, as UTF-16 and archives do")
    return words


def _lines(path: Path) -> list[Any]:
    """A text file's lines. JSON under another name, or from a pipe, gives its records."""
    text = _decoded(path)
    lines = text.split("\n")
    for pieces in (lines, [text]):
        with contextlib.suppress(ValueError):
            records = [json.loads(piece) for piece in pieces if piece.strip()]
            if all(isinstance(record, dict | list) for record in records):
                return records[0] if len(records) == 1 and isinstance(records[0], list) else records
    return lines


def _table(path: Path, kind: str) -> Iterator[Any]:
    datasets = require("datasets", f"reading {path.name}")
    options: dict[str, Any] = {}
    if kind == "csv":
        # Spreadsheets separate by commas, semicolons or tabs, and the header shows which.
        with datasets.utils.file_utils.xopen(str(path), "rb") as file:
            header, *below = [file.readline() for _ in range(_ROWS_TO_CHOOSE_BY)]
        _refuse_title(path, [line.decode("utf-8-sig", "replace") for line in (header, *below)])
        # With one column there is no separator, and a comma is text.
        options = {"sep": chr(max(b"\x1f,;\t", key=header.count)), "keep_default_na": False}  # "NA" may be text.
    read = getattr(datasets.Dataset, f"from_{kind}")
    yield from read(glob.escape(str(path)), split="train", streaming=True, **options)


def _refuse_title(path: Path, lines: list[str]) -> None:
    """A title would be taken for the name of a lone column, and each whole row for its text."""
    for separator in ",;\t":
        with contextlib.suppress(csv.Error):  # A cell may be longer than that module reads.
            first, *rows = [row for row in csv.reader(lines, delimiter=separator) if any(row)] or [[""]]
            widths = {len(row) for row in (rows[:-1] if lines[-1] else rows)}  # The last may be cut short.
            if len(rows) > 1 and len(widths) == 1 and widths != {1} and not any(first[1:]) and not names_text(first[0]):
                raise FormatError(f"{path} seems to have a title above its header, {first[0]!r:.60}; remove that line")


def _data_set(source: str, default_split: str) -> tuple[str, Iterable[Any]]:
    datasets = require("datasets", f"there is no file {source!r}, and a data set of that name")
    name, config, split, *_ = [source, "", ""] if Path(source).is_dir() else [*source.split(":"), "", ""]
    try:
        if any(Path(name, mark).is_file() for mark in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
    except Exception as error:  # The library raises its own, its HTTP client's and built-in classes.
        raise ArgumentError(f"text is {source!r}, which is neither a file nor a readable data set: {error}") from error
    if not isinstance(found, Mapping):
        return source, found
    split = _split(found, split or default_split, source)
    return f"{name}:{config}:{split}", found[split]
