"""Damaged files are refused or read rightly, never misread."""

import gzip
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from fuzzing import seeds

SAMPLES = [
    b"%%MatrixMarket matrix coordinate real general\n% note\n3 4 4\n1 1 2.5\n2 2 -1.5e+02\n3 4 .25\n1 1 7\n",
    b"%%MatrixMarket matrix coordinate integer symmetric\n3 3 3\n1 1 12\n3 1 -40\n3 2 9\n",
    b"%%MatrixMarket matrix coordinate complex hermitian\n2 2 2\n1 1 3 0\n2 1 1.5 -2e1\n",
    b"%%MatrixMarket matrix coordinate pattern general\n2 12 2\n1 11\n2 3\n",
    b"%%MatrixMarket matrix array real general\n2 2\n1.25\n-2\n3e-2\n4\n",
]
INSERTS = [*(bytes([byte]) for byte in b"019 \t\r\n\f\0%+-.,eEdDx_\xff"), b"inf", b"nan", b"9" * 20, b"e400", b"\r\n"]


def damaged(rng, content, start=0):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(min(start, len(data)), len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 5])] = rng.choice([b"", rng.choice(INSERTS), rng.randbytes(1)])
    return bytes(data)


def whole(word):
    number = Fraction(word)
    assert number.denominator == 1
    return int(number)


def read_plainly(content):
    """The matrix as {(row, column): value}, by Python's own conversions, which take a whole word or nothing."""
    banner, *lines = content.lower().splitlines()
    _, _, layout, field, symmetry = banner.decode().split()
    uncommented = (re.split(r"(?<!\S)%", line.decode(errors="replace"))[0] for line in lines)
    sizes, *entries = filter(None, (line.replace("d", "e").split() for line in uncommented))
    sizes = [whole(word) for word in sizes]
    if layout == "array":
        places = [(row, column) for column in range(sizes[1]) for row in range(sizes[0])]
    else:
        places = [(whole(words.pop(0)) - 1, whole(words.pop(0)) - 1) for words in entries]
        assert len(places) == sizes[2]
    matrix = {}
    for place, words in zip(places, entries, strict=True):
        parts = [whole(word) if field == "integer" else float(word) for word in words]
        assert len(parts) == {"pattern": 0, "complex": 2}.get(field, 1)
        value = complex(*parts) if field == "complex" else (parts or [1])[0]
        matrix[place] = matrix.get(place, 0) + value
        if symmetry != "general" and place[0] != place[1]:
            matrix[place[::-1]] = matrix.get(place[::-1], 0) + value.conjugate()
    return matrix


def test_a_damaged_matrix_market_file_is_never_misread(tmp_path):
    path, outcomes = tmp_path / "m.mtx", set()
    for seed in seeds(1500):
        rng = random.Random(seed)
        sample = rng.choice(SAMPLES)
        path.write_bytes(content := damaged(rng, sample, start=sample.index(b"\n") + 1))
        try:
            matrix = spmul.read_matrix(path)
        except spmul.FormatError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        if isinstance(matrix, np.ndarray):
            found = dict(np.ndenumerate(matrix))
        else:
            entries = matrix.to_scipy()
            found = dict(zip(zip(entries.row, entries.col, strict=True), entries.data, strict=True))
        expected = read_plainly(content)
        assert found.keys() == expected.keys(), content
        np.testing.assert_array_equal([found[place] for place in expected], list(expected.values()), repr(content))
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("ignore")  # NumPy's reader of headers warns of what it finds odd.
def test_any_damaged_file_gives_a_matrix_or_a_format_error(tmp_path):
    matrix = sp.coo_array([[1.0, 0, 2], [0, 3, 0]])
    np.save(tmp_path / "m.npy", matrix.toarray())
    samples = {"m.mtx": SAMPLES[0], "m.gz": gzip.compress(SAMPLES[1], mtime=0), "m.smtx": b"2, 3, 3\n0 2 3\n0 2 1\n"}
    for layout in ("csr", "coo", "bsr", "dia"):
        sp.save_npz(tmp_path / f"{layout}.npz", matrix.asformat(layout), compressed=layout == "csr")
    samples |= {path.name: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    refusals = 0
    for seed in seeds(1500):
        rng = random.Random(seed)
        name, sample = rng.choice(list(samples.items()))
        (tmp_path / name).write_bytes(damaged(rng, sample))
        try:
            assert spmul.read_matrix(tmp_path / name).ndim in (1, 2)
        except spmul.FormatError:
            refusals += 1
    assert refusals > 1000
