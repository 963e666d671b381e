"""`spmul multiply`, and what `spmul inspect` says of a matrix file."""

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from sparse_support import assert_equal
from spmul._io.matrices import summary

A = np.array([[1, 0, 2], [0, 0, -3]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, matrix in {"a.mtx": sp.coo_array(A), "a.npy": A, "row.npy": A[0], "column.npy": A[:, 2]}.items():
        spmul.write_matrix(name, matrix)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.mtx a.mtx --transpose-b", A @ A.T),
        ("a.mtx a.npy --transpose-a", A.T @ A),
        ("a.npy a.npy --transpose-a", A.T @ A),
        ("a.mtx row.npy", A @ A[0]),
        ("column.npy a.npy", A[:, 2] @ A),
        ("row.npy row.npy", [5]),
    ],
)
def test_multiply_writes_the_product(command, device, arguments, expected):
    status, printed, _ = command("multiply", *arguments.split(), "-o", "c.npz", "--device", device)
    assert (status, printed[:6]) == (0, "c.npz:")
    product = spmul.read_matrix("c.npz")
    assert isinstance(product, spmul.SparseMatrix) == (arguments.count(".mtx") == 2)
    assert_equal(product, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.mtx a.npy -o row.npy", "cannot multiply a.mtx (2 x 3) by a.npy (2 x 3)"),
        ("a.mtx absent.mtx -o row.npy", "absent.mtx"),
        ("a.mtx row.npy -o c.csv", "expected it to end in .mtx"),
        ("a.mtx row.npy -o absent/c.mtx", "cannot write absent/c.mtx"),
    ],
)
def test_multiply_fails_in_one_line_and_loses_nothing(command, arguments, message):
    status, _, errors = command("multiply", *arguments.split())
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert_equal(np.load("row.npy"), A[0])


def multiply_files(command, a, b, *options):
    spmul.write_matrix("left.npz", a)
    spmul.write_matrix("right.npz", b)
    return command("multiply", "left.npz", "right.npz", "-o", "c.npz", *options)


@pytest.mark.parametrize("wrap", [np.asarray, sp.csc_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (np.uint16([[300, 400]]), np.uint16([[300], [400]]), [], np.int64([[250000]])),
        (np.int8([[-128, -128]]), np.uint8([[255], [255]]), [], np.int64([[-65280]])),
        (np.int64([[2**63 - 1, 2**62, -(2**62)]]), np.int64([[1], [4], [4]]), [], np.int64([[2**63 - 1]])),
        (np.uint64([[2**63, 1]]), np.uint8([[1], [5]]), [], np.uint64([[2**63 + 5]])),
        (np.int64([[2**62]]), np.int64([[8]]), ["--dtype", "float64"], np.float64([[2**65]])),
        (np.ones((1, 2), bool), np.ones((2, 1), bool), [], np.array([[True]])),
        (np.ones((1, 2), bool), np.ones((2, 1), bool), ["--dtype", "int64"], np.int64([[2]])),
    ],
)
def test_multiply_never_wraps(command, device, wrap, a, b, options, expected):
    assert multiply_files(command, sp.csr_array(a), wrap(b), *options, "--device", device)[0] == 0
    product = spmul.read_matrix("c.npz")
    np.testing.assert_array_equal(product if wrap is np.asarray else product.to_dense(), expected, strict=True)


def test_multiply_does_not_overflow_float16(command, device):
    assert multiply_files(command, np.float16([[300]]), np.float16([[300]]), "--device", device)[0] == 0
    assert spmul.read_matrix("c.npz").tolist() == [[90000]]


@pytest.mark.parametrize("wrap", [np.asarray, sp.csc_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([[2**62, 2**62]], [[1], [1]]),
        ([[-(2**63)]], [[-1]]),
        ([[2**62 + 4, -(2**62)]], [[2**62], [2**62]]),  # The sum is 2^64, but 0 in int64 and in float64.
    ],
)
def test_multiply_refuses_what_64_bits_cannot_hold(command, tmp_path, device, wrap, a, b):
    status, _, errors = multiply_files(command, sp.csr_array(a), wrap(b), "--device", device)
    assert status == 1 and "overflows int64; add --dtype float64" in errors
    assert not (tmp_path / "c.npz").exists()


def test_the_description_of_a_matrix():
    assert summary.describe(spmul.read_matrix("a.mtx")) == {
        "kind": "sparse",
        "shape": "2 x 3",
        "type": "int64",
        "entries": "3 (50% full)",
        "row lengths": "1 to 2, mean 1.5",
        "empty rows": "0",
        "bandwidth": "0 below the diagonal, 2 above",
        "symmetry": "not square",
        "values": "-3 to 2",
    }
    assert summary.describe(np.zeros((0, 4)))["entries"] == "0 (0% full)"
    assert summary.describe(np.array([np.nan, 3j]))["values"] == "3 to 3 in magnitude, 1 not finite"
    assert summary.describe(np.eye(2, dtype=bool))["values"] == "True to True"


@pytest.mark.parametrize(
    ("below", "symmetry"),
    [
        (1 + 1j, "symmetric"),
        (1 - 1j, "Hermitian"),
        (-1 - 1j, "skew-symmetric"),
        (2, "of the pattern only"),
        (0, "none"),
    ],
)
def test_symmetry_is_found_from_the_entries(below, symmetry):
    assert summary.describe(np.array([[0, 1 + 1j], [below, 0]]))["symmetry"] == symmetry


def test_the_drawing_of_a_pattern():
    assert summary.draw(A).splitlines() == ["+------+", "|@@  @@|", "|    @@|", "+------+"]
    lines = summary.draw(spmul.as_sparse(sp.eye_array(6400))).splitlines()[1:-1]
    assert [line[1:-1].index("@@") for line in lines] == list(range(0, 64, 2))


def test_multiply_does_not_round_integers_of_mixed_signs(command):
    status, _, errors = multiply_files(command, np.uint64([[2**53 + 1]]), np.int8([[1]]))
    assert status == 1 and "add --dtype float64" in errors
