"""Finds the model to learn from, and makes sure that it can teach this one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from spmul._core.errors import ArgumentError, Error, FormatError
from spmul.models._folder import recorded_original
from spmul.models._source import Source, check_sizes, folder_of, is_language_model, read_tokenizer


def find_teacher(teacher: Source | None, student: Path) -> Path:
    name = recorded_original(student) if teacher is None else teacher
    if name is None:
        raise ArgumentError(f"{student} does not record its original; give the dense model as --teacher")
    try:
        folder = folder_of(name)
    except Error as error:
        if teacher is not None:
            raise
        raise ArgumentError(f"the recorded original is gone ({error}); give the dense model as --teacher") from None
    if folder.samefile(student):
        raise ArgumentError(f"the teacher is {student} itself; expected the dense model")
    return folder


def check_teacher(teacher: Any, student: Any, teacher_folder: Path, student_folder: Path) -> None:
    """Any language model with the same vocabulary will do. Other models' outputs must mean the same."""
    if type(teacher) is not type(student) and not (is_language_model(teacher) and is_language_model(student)):
        raise ArgumentError(f"the teacher is a {type(teacher).__name__}; expected a {type(student).__name__}")
    check_sizes("teacher", teacher, student)
    try:
        is_same = read_tokenizer(teacher_folder).get_vocab() == read_tokenizer(student_folder).get_vocab()
    except FormatError:  # A vision model has no tokenizer, and the teacher needs none of its own.
        return
    if not is_same:
        raise ArgumentError("the teacher's tokenizer has other tokens than the model's; expected the same vocabulary")
