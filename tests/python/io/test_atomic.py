"""A file that is written again keeps all that `open` would keep."""

import errno
import os
import shutil
import struct
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import spmul
from spmul._io.atomic import replacing

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as several users")
OWNER, COLLEAGUE, TEAM = 1234, 1235, 1236
ACL = "system.posix_acl_access"


@pytest.fixture
def path():
    """In a folder that other users can reach, as pytest's is not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        (made := Path(folder, "m.npy")).write_bytes(b"old and longer")
        yield made


@contextmanager
def acting_as(user, group):
    before = os.getegid()
    os.setegid(group)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(before)


def write(path, **options):
    with replacing(path, **options) as file:
        file.write(b"new")


def state(path):
    assert list(path.parent.iterdir()) == [path]
    found = path.stat()
    return path.read_bytes(), found.st_uid, found.st_gid, found.st_mode & 0o7777


@pytest.mark.parametrize(
    "save", [lambda path: spmul.save(path, {"x": np.ones(2)}), lambda path: spmul.write_matrix(path, np.ones(2))]
)
def test_a_read_only_file_is_refused(path, save):
    path.chmod(0o444)
    before = state(path)
    with pytest.raises(PermissionError, match=r"read-only.*m\.npy") as caught:
        save(path)
    assert isinstance(caught.value, spmul.Error) and state(path) == before


@needs_root
def test_another_users_file_is_refused_though_the_folder_is_open(path):
    path.chmod(0o644)
    with acting_as(COLLEAGUE, TEAM), pytest.raises(PermissionError):
        write(path)
    assert path.read_bytes() == b"old and longer"


@needs_root
@pytest.mark.parametrize("writer", [0, OWNER, COLLEAGUE])
def test_the_owner_and_the_group_stay(path, writer):
    os.chown(path, OWNER, TEAM)
    path.chmod(0o660)
    with acting_as(writer, TEAM):
        write(path)
    assert state(path) == (b"new", OWNER, TEAM, 0o660)


@needs_root
def test_a_failed_copy_into_a_colleagues_file_keeps_the_new_one(path, monkeypatch):
    def fail(*files):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.chmod(0o666)
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with acting_as(COLLEAGUE, TEAM), pytest.raises(OSError, match="No space") as caught:
        write(path)
    (whole,) = path.parent.glob(".spmul-*")
    assert whole.read_bytes() == b"new" and whole.name in str(caught.value)


def test_an_access_list_stays(path):
    """Without its list, this file's permissions would let the group read it."""
    entries = [(1, 6, -1), (2, 4, COLLEAGUE), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # tag, rights, user
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, ACL, access)
    except OSError as error:
        pytest.skip(f"the file system has no access lists: {error}")
    write(path)
    assert os.getxattr(path, ACL) == access


def test_a_private_file_is_never_open_to_others(path):
    path.chmod(0o600)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
    path.unlink()
    write(path, mode=0o600)
    assert state(path)[3] == 0o600


def test_a_link_is_followed_even_to_a_file_yet_to_be_made(tmp_path):
    (link := tmp_path / "link").symlink_to("real")
    for _ in range(2):
        write(link)
        assert link.is_symlink() and (tmp_path / "real").read_bytes() == b"new"


def test_a_loop_of_links_is_not_replaced(tmp_path):
    (link := tmp_path / "link").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links"):
        write(link)
    assert list(tmp_path.iterdir()) == [link] and link.is_symlink()
