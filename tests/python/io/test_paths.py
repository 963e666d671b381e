"""Every call that takes a path fails with an error that is both spmul's and Python's usual one."""

import errno
import pickle

import numpy as np
import pytest

import spmul

pytestmark = pytest.mark.parametrize(
    "call",
    [
        spmul.load,
        spmul.read_matrix,
        lambda path: spmul.save(path, {"x": np.ones(2)}),
        lambda path: spmul.write_matrix(path, np.ones(2)),
    ],
    ids=["load", "read_matrix", "save", "write_matrix"],
)


def test_a_missing_folder(call, tmp_path):
    path = tmp_path / "absent" / "m.npy"
    with pytest.raises(spmul.Error, match="absent") as caught:
        call(path)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, FileNotFoundError)
        assert (error.errno, error.filename) == (errno.ENOENT, str(path))


def test_something_that_is_not_a_path(call):
    with pytest.raises(spmul.DTypeError, match="path is None"):
        call(None)
    with pytest.raises(spmul.ArgumentError, match="null character"):
        call("a\0.npy")
