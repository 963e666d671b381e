"""The errors of a call that takes a path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from spmul._core.errors import ArgumentError, DTypeError, Error, OutOfMemoryError


class FileError(Error, OSError):
    """The system could not read or write a file."""


class MissingFileError(FileError, FileNotFoundError): ...


class ForbiddenFileError(FileError, PermissionError): ...


class IsAFolderError(FileError, IsADirectoryError): ...


class NotAFolderError(FileError, NotADirectoryError): ...


_OURS: dict[type[OSError], type[FileError]] = {
    OSError: FileError,
    FileNotFoundError: MissingFileError,
    PermissionError: ForbiddenFileError,
    IsADirectoryError: IsAFolderError,
    NotADirectoryError: NotAFolderError,
}


@contextmanager
def accessing(path: object) -> Iterator[None]:
    """Checks that `path` is one, and makes the system's errors spmul's too. They keep their class and `errno`."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"path is {path!r}; expected a string or an os.PathLike")
    if "\0" in os.fsdecode(path):
        raise ArgumentError(f"path is {path!r}; expected no null character in it")
    try:
        yield
    except MemoryError as error:
        if type(error) is not OutOfMemoryError and isinstance(error, OutOfMemoryError):
            raise  # It is PyTorch's or CuPy's class too, and must stay so.
        raise OutOfMemoryError(f"{path}: {str(error) or 'out of memory'}") from None
    except OSError as error:
        if (ours := _OURS.get(type(error))) is None:
            raise
        arguments = error.args if error.filename is None else (*error.args, error.filename, None, error.filename2)
        raise ours(*arguments).with_traceback(error.__traceback__) from None
