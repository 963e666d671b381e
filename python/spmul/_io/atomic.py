"""Writing a file so that a failure leaves what was there."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from spmul._core.errors import ArgumentError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuses a read-only file, which a rename would replace. Root is refused too if no one may write to the file."""
    if Path(path).is_file() and not (
        os.access(path, os.W_OK, effective_ids=True) and Path(path).stat().st_mode & 0o222
    ):
        raise PermissionError(errno.EACCES, "Permission denied, since the file is read-only", os.fspath(path))


def check_destination(path: Path | None) -> None:
    """Fails before the long work that makes the file, not after it."""
    if path is None:
        return
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ArgumentError(f"cannot write {path}; expected a file's name in a folder that exists")
    check_writable(path)


def _inherit(draft: Path, old: Path) -> bool:
    """Gives the draft the old file's owner, group, permissions and access list, if the system allows that."""
    wanted, found = old.stat(), draft.stat()
    if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
        try:
            os.chown(draft, wanted.st_uid, wanted.st_gid)
        except OSError:
            return False
    with suppress(OSError):  # The folder's default list may admit users whom the old file did not.
        os.removexattr(draft, "system.posix_acl_access")
    shutil.copystat(old, draft)
    os.utime(draft)
    return True


def _copy_into(old: Path, draft: Path) -> None:
    """Keeps the owner of a file that we may write to but not give away. If this is cut short, the draft survives."""
    with draft.open("rb") as source, old.open("r+b") as file:
        whole = draft.replace(draft.with_suffix(".new"))
        try:
            shutil.copyfileobj(source, file)
            file.truncate()
            os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}; the new file is whole in {whole}") from None
    whole.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str], *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` once it is complete and on disk.

    As with `open`, a symbolic link is followed, a device or a pipe is written to, a read-only file is refused, and a
    file keeps its owner and permissions. One that did not exist gets `mode`, less the umask.
    """
    if Path(path).exists() and not Path(path).is_file():
        with Path(path).open("wb") as special:
            yield special
        return
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".spmul-{secrets.token_hex(8)}.tmp")
    exists = os.path.lexists(target)
    try:
        # The draft of a private file must never be open to others.
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if exists else mode)) as file:
            can_rename = not exists or _inherit(draft, target)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if can_rename:
            draft.replace(target)
        else:
            _copy_into(target, draft)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if draft.exists():
            draft.unlink()
