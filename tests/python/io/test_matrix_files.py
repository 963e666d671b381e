"""read_matrix and write_matrix: what is read, what is refused, and that a write loses nothing."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import spmul
from spmul._io.matrices import market

CLEAN = "%%MatrixMarket matrix coordinate real general\n% a note\n2 3 3\n1 1 2.5\n2 2 150.0\n1 3 -0.25\n"
CLEAN_MATRIX = [[2.5, 0, -0.25], [0, 150, 0]]


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="m.mtx"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return dense(spmul.read_matrix(tmp_path / name))

    return read_content


@pytest.fixture(params=[1, 1 << 22], ids=["line by line", "one block"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(market, "BLOCK_CHARACTERS", request.param)


def dense(matrix):
    return matrix.to_dense() if isinstance(matrix, spmul.SparseMatrix) else matrix


def text(banner, *lines):
    return "\n".join([f"%%MatrixMarket {banner}", *lines]) + "\n"


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def npz(compression=zipfile.ZIP_STORED, /, **members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(f"{name}.npy", member if isinstance(member, bytes) else npy(np.asarray(member)))
    return file.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bare cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": CLEAN.replace("note", "café").encode("latin-1"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "upper case": CLEAN.replace("150.0", "1.5e2").upper(),
    "tabs": CLEAN.replace(" ", "\t"),
    "padding": "  " + CLEAN.replace("\n", "  \n  "),
    "plus signs": CLEAN.replace("1 1 2.5", "+1 +1 +2.5").replace("150.0", "+1.5e+2"),
    "fortran exponent": CLEAN.replace("150.0", "1.5D+02").replace("-0.25", "-.25d0"),
    "leading zeros": CLEAN.replace("2 2 150.0", "02 002 0150."),
    "comments among entries": CLEAN.replace("2.5\n", "2.5 % inf\n% more\n"),
    "one percent": CLEAN[1:],
    "float": CLEAN.replace("real", "float"),
    "indices with exponents": CLEAN.replace("2 3 3", "2e+00 3.0 3").replace("1 3 ", "1.000000e+00 0.3D1 "),
    "long exponent": CLEAN.replace("150.0", "1.5e+002"),
    "utf-16 in gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "xz": lzma.compress(CLEAN.encode()),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, any_block_size, spelling):
    assert read(SPELLINGS[spelling]).tolist() == CLEAN_MATRIX


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["matrix coordinate pattern symmetric", "2 2 2", "2 1", "2 2"], [[0.0, 1], [1, 1]]),
        (["matrix coordinate integer skew-symmetric", "2 2 1", "2 1 5"], [[0, -5], [5, 0]]),
        (["matrix coordinate integer skew-symmetric", "2 2 2", "1 1 4", "2 1 5"], [[4, -5], [5, 0]]),
        (["matrix coordinate complex hermitian", "2 2 2", "1 1 3 0", "2 1 1 2"], [[3, 1 - 2j], [1 + 2j, 0]]),
        (["matrix coordinate integer symmetric", "3 3 2", "1 2 4", "3 1 5"], [[0, 4, 5], [4, 0, 0], [5, 0, 0]]),
        (["matrix coordinate integer general", "1 1 2", "1 1 2", "1 1 3"], [[5]]),
        (["matrix coordinate integer general", "1 2 0"], [[0, 0]]),
        (["matrix array integer general", "2 2", "1", "2", "3", "4"], [[1, 3], [2, 4]]),
        (["matrix array integer symmetric", "3 3", *"123456"], [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        (["matrix array integer skew-symmetric", "3 3", *"123"], [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        (["matrix array complex hermitian", "2 2", "1 0", "2 3", "4 0"], [[1, 2 - 3j], [2 + 3j, 4]]),
        (["matrix array double general", "3 1", "-Inf", "NaN", "+infinity"], [[-np.inf], [np.nan], [np.inf]]),
        (["matrix array integer general", "2 1", "1", str(2**64 - 1)], np.array([[1], [2**64 - 1]], np.uint64)),
        (["vector array real general", "2", "7", "8"], [[7.0], [8]]),
        (["vector coordinate real general", "3 2", "3 7", "1 8"], [[8.0], [0], [7]]),
        (["vector coordinate pattern general", "3 2", "% note", " 3", "1"], [[1.0], [0], [1]]),
        (["matrix array float skew-symmetric", "1 1"], [[0.0]]),
        (["matrix array integer general", "3 1", "1e+05", "-2.0", "9007199254740993.0"], [[10**5], [-2], [2**53 + 1]]),
    ],
)
def test_each_field_and_symmetry(read, any_block_size, lines, expected):
    np.testing.assert_array_equal(read(text(*lines)), np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("2 2 1\n1 1 1\n", "line 1: expected a Matrix Market banner"),
        (CLEAN.replace("real", "quaternion"), "line 1: .*field is 'quaternion'"),
        (CLEAN.replace(" general", ""), "line 1: the banner must name"),
        (CLEAN.replace("general", "symmetric"), "line 3: .*must be square"),
        (CLEAN.replace("2 3 3", "2 -3 3"), "line 3: the number of columns '-3' is out of range"),
        (CLEAN.replace("2 3 3", f"{2**40} 3 3"), f"line 3: the number of rows '{2**40}' .*; expected 0 to 2147482624"),
        (CLEAN.replace("2 3 3", "2 3"), "line 3: expected number of rows, number of columns, number of entries"),
        (text("matrix array real general", "% note"), "line 2: expected the sizes, found the end"),
        (CLEAN.replace("2 3 3", "2 3 2"), "line 6: more entries than the 2"),
        (CLEAN.replace("2 3 3", f"2 3 {10**15}"), f"line 6: the file ends after 3 entries, of the {10**15}"),
        (CLEAN.replace("2 2 ", "3 2 "), "line 5: the row '3' is out of range"),
        (CLEAN.replace("2 2 ", "\n% gap\n2 0 "), "line 7: the column '0' is out of range"),
        (CLEAN.replace("2 2 ", "2 2.5 "), "line 5: the column is '2.5'"),
        (CLEAN.replace("150.0", "1E400"), "line 5: the value '1E400' is out of range"),
        (CLEAN.replace("150.0", "1e400").replace("2.5", "inf"), "line 5: the value '1e400' is out of range"),
        (CLEAN.replace("150.0", "1 2"), "line 5: expected row, column, value"),
        (CLEAN.replace("150.0", ""), "line 5: expected row, column, value"),
        (CLEAN.replace("real", "integer"), "line 4: the integer value is '2.5'; expected a whole number"),
        (CLEAN.replace("150.0", "50%"), "line 5: the value is '50%'; .*no percent sign"),
        (CLEAN.replace("150.0", "50 %"), "line 5: expected row, column, value .*found '2 2 50 %'"),
        (CLEAN.replace("2 2 ", f"{2**40} 2 "), f"line 5: the row '{2**40}' is out of range"),
        (CLEAN.replace("2 2 ", "1e999999999 2 "), "line 5: the row '1e999999999' is out of range"),
        (CLEAN.replace("2 2 ", "1e-999999999 2 "), "line 5: the row is '1e-999999999'"),
        (text("matrix coordinate integer general", "1 1 2", "1 1 -1", f"1 {2**31} 1"), "line 4: the column .*range"),
        (CLEAN.replace("2 2 ", "nan 2 "), "line 5: the row is 'nan'"),
        (text("vector coordinate pattern general", "2000000 1", "1.23457e+06"), "line 3: .*may have been rounded"),
        (text("vector coordinate integer general", "2 2", "1 1", "3 1"), "line 4: the row '3' is out of range"),
        (CLEAN.replace("real", "pattern"), "line 4: expected row, column"),
        (text("matrix array real general", "1000000 1000000", "1"), "line 3: the file ends after 1 entries"),
        (text("matrix array real general", "2 1", "1 2"), "line 3: expected one value a line"),
        (text("matrix array pattern general", "1 1"), "line 1: .*'pattern'"),
        (text("matrix array integer general", "1 1", str(2**64)), "line 3: .*out of range"),
        (text("matrix array integer general", "2 1", str(2**63), "-1"), "64-bit"),
        (text("matrix array integer skew-symmetric", "2 2", str(-(2**63))), "line 3: .*out of range"),
        (text("vector array real symmetric", "1", "1"), "line 1: a file cannot be both 'vector' and 'symmetric'"),
        (text("matrix coordinate real symmetric", "2 2 2", "1 2 1", "2 1 1"), r"both \(2, 1\) and \(1, 2\)"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-6], "damaged or cut short"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_invalid_file_is_refused_with_its_line_and_cause(read, any_block_size, content, message):
    with pytest.raises(spmul.Error, match=rf"m\.mtx: .*{message}") as caught:
        read(content)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "value", ["1,5", "1.5.2", "1.5+102", "0x10", "1e", "1_000", "1/2", "2f", "+-1", "1\0", "\uff11"]
)
def test_a_value_with_a_readable_start_is_not_cut_short(read, value):
    with pytest.raises(spmul.Error, match="line 5: the value is"):
        read(CLEAN.replace("150.0", value))


def test_an_index_as_r_writes_it(tmp_path):
    (tmp_path / "m.mtx").write_text(text("matrix coordinate real general", "2e+05 1e+05 1", "1e+05 1e+05 7"))
    found = spmul.read_matrix(tmp_path / "m.mtx").to_scipy()
    assert (found.shape, found.row.tolist(), found.col.tolist()) == ((200000, 100000), [99999], [99999])


def written_by(write):
    write(file := io.BytesIO())
    return file.getvalue()


def pack_in_tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        (member := tarfile.TarInfo("m/m.mtx")).size = len(CLEAN)
        archive.addfile(member, io.BytesIO(CLEAN.encode()))


def pack_in_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("m.mtx", CLEAN)
        archive.writestr("labels.npy", written_by(lambda labels: np.save(labels, [1, 2])))


def harwell_boeing():
    scipy.io.hb_write(file := io.StringIO(), sp.csc_array(CLEAN_MATRIX))
    return file.getvalue()


OTHER_FORMATS = {
    r"MATLAB \.mat file; read it with scipy\.io\.loadmat": written_by(lambda file: scipy.io.savemat(file, {"a": 1})),
    r"MATLAB \.mat": written_by(lambda file: scipy.io.savemat(file, {"a": sp.csc_array(CLEAN_MATRIX)}, format="4")),
    "HDF5.*h5py": b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF",
    "Harwell-Boeing.*hb_read": harwell_boeing(),
    "Rutherford-Boeing": "title\r\n  3  1  1  1\r\npsa    2    2    1    0\r\n(3I2) (1I2)\r\n",
    "tar archive; unpack": written_by(pack_in_tar),
    r"zip archive of m\.mtx.*unzip": written_by(pack_in_zip),
    "edge list.*loadtxt": "# FromNodeId\tToNodeId\n0\t1\n",
    "CSV table": "source,target,weight\r\n0,1,0.5\r\n",
    "pickle": pickle.dumps(CLEAN_MATRIX),
    "git lfs pull": "version https://git-lfs.github.com/spec/v1\n",
    "web page": "\n<!DOCTYPE html>",
}


@pytest.mark.parametrize("message", OTHER_FORMATS)
def test_another_format_is_named_with_what_to_do(read, message):
    with pytest.raises(spmul.FormatError, match=message):
        read(OTHER_FORMATS[message])


@pytest.mark.parametrize("name", ["w.smtx.mtx", "w.smtx.mtx.gz", "w.smtx.npz", "w.npy.mtx", "W.MTX"])
def test_any_name_that_is_written_is_read(tmp_path, name):
    spmul.write_matrix(tmp_path / name, sp.coo_array(CLEAN_MATRIX))
    assert spmul.read_matrix(tmp_path / name).to_dense().tolist() == CLEAN_MATRIX


@pytest.mark.parametrize("spelling", ["clean", "gzip"])
def test_a_pipe_is_read(spelling):
    content, (source, sink) = SPELLINGS[spelling], os.pipe()
    with os.fdopen(source, "rb"):
        with os.fdopen(sink, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        assert spmul.read_matrix(f"/dev/fd/{source}").to_dense().tolist() == CLEAN_MATRIX


def test_repeats_that_overflow_their_type_are_refused(read):
    counts = npz(format="coo", shape=[1, 1], row=[0] * 300, col=[0] * 300, data=np.ones(300, np.uint8))
    for content in (counts, text("matrix coordinate integer general", "1 1 2", *[f"1 1 {2**62}"] * 2)):
        with pytest.raises(spmul.FormatError, match="repeat"):
            read(content)


def test_a_missing_file_raises_what_open_does(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        spmul.read_matrix(tmp_path / "absent.mtx")


def test_smtx(read):
    assert read("2, 3, 3\n0 2 3\n0 2 1\n", "m.smtx").tolist() == [[1, 0, 1], [0, 1, 0]]
    with pytest.raises(spmul.Error, match="line 3: expected 3 column indices, found 2"):
        read("2, 3, 3\n0 2 3\n0 2\n", "m.smtx")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipys_archives(tmp_path, layout):
    sp.save_npz(tmp_path / "m.npz", sp.coo_array(CLEAN_MATRIX).asformat(layout))
    assert spmul.read_matrix(tmp_path / "m.npz").to_dense().tolist() == CLEAN_MATRIX


def test_npy_in_either_order_and_endianness(read):
    assert read(npy(np.asfortranarray(CLEAN_MATRIX, ">f4")), "m.npy").tolist() == CLEAN_MATRIX


CSR = {"format": "csr", "shape": [2, 2], "data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2]}


def test_numpys_files_in_other_forms(read):
    coo = {"format": "coo", "shape": [2, 2], "row": [0, 1], "col": [0, 1], "data": np.float16([1, 2])}
    swapped = CSR | {"data": np.array([1, 2], ">f8")}
    for content in (gzip.compress(npy(np.diag([1, 2]))), gzip.compress(npz(**CSR)), npz(**coo), npz(**swapped)):
        assert read(content).tolist() == [[1, 0], [0, 2]]


OVERSTATED = npy(np.zeros(2)).replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }")
BAD_NUMPY_FILES = {
    "has 16 bytes, but its header promises 16000000000000": OVERSTATED,
    r"data\.npy has 16 bytes": npz(**CSR | {"data": OVERSTATED}),
    "has 17 bytes": npy(np.zeros(2)) + b"\0",
    "pickled": npy(np.array([{}]), allow_pickle=True),
    r"data\.npy holds pickled": npz(**CSR | {"data": npy(np.array([{}, {}]), allow_pickle=True)}),
    "expected a vector or a matrix": npy(np.zeros((2, 2, 2))),
    "type is <U1": npy(np.array(["a"])),
    "damaged header": npy(np.zeros(2))[:20],
    "damaged header: ": b"\x93NUMPY\1\0\5\0" + b" a\n\0\n",
    "damaged or cut short": npz(**CSR)[:-30],
    "damaged or cut short: 'utf-8'": npz(é=[1]).replace("é".encode(), b"\xff\xff"),
    "damaged or cut short: Corrupt": npz(zipfile.ZIP_LZMA, a=[1]).replace(b"\x80\0\0", b"\x80\0\xff", 1),
    "found a, b": npz(a=[1], b=[2]),
    "row is not a file in the archive": npz(**CSR | {"format": "coo"}),
    "'indices' holds float64": npz(**CSR | {"indices": [0.5, 1]}),
    "do not make a sparse matrix: index pointer size": npz(**CSR | {"indptr": [0, 2]}),
    "is 7": npz(**CSR | {"indices": [0, 7]}),
}


@pytest.mark.parametrize("message", BAD_NUMPY_FILES)
def test_a_bad_numpy_file_is_refused(read, message):
    with pytest.raises(spmul.Error, match=rf"m\.bin: .*{message}"):
        read(BAD_NUMPY_FILES[message], "m.bin")


@pytest.mark.parametrize("ending", [".mtx", ".mtx.gz", ".npz", ".npy"])
@pytest.mark.parametrize("wrap", [np.asarray, sp.csc_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "matrix",
    [
        np.array([[True, False], [True, True]]),
        np.array([[-128, 0, 127]], np.int8),
        np.array([[2**63 - 1, -(2**63)]]),
        np.array([[2**64 - 1], [0]], np.uint64),
        np.array([[0.1, 0], [np.inf, np.nan]], np.float32),
        np.array([[5e-324, 1 / 3], [1 / 3, -1.7976931348623157e308]]),
        np.array([[0.1 + 0.2j, 0, -1j]], np.complex64),
        np.zeros((2, 3), np.complex128),
        np.zeros((0, 3), np.int32),
    ],
    ids=lambda matrix: str(matrix.dtype),
)
def test_every_value_survives_a_round_trip(tmp_path, ending, wrap, matrix):
    spmul.write_matrix(tmp_path / f"m{ending}", wrap(matrix))
    back = spmul.read_matrix(tmp_path / f"m{ending}")
    assert isinstance(back, np.ndarray) == (wrap is np.asarray or ending == ".npy")
    assert dense(back).dtype.kind == matrix.dtype.kind.replace("b", "i" if "mtx" in ending else "b")
    np.testing.assert_array_equal(dense(back), matrix)


def test_bf16_is_written_as_fp32(tmp_path):
    spmul.write_matrix(tmp_path / "m.npy", np.array([1.5, -3], ml_dtypes.bfloat16))
    np.testing.assert_array_equal(np.load(tmp_path / "m.npy"), np.float32([1.5, -3]), strict=True)


def test_a_write_follows_a_link_and_keeps_the_permissions(tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    spmul.write_matrix(tmp_path / "link.npy", np.eye(2))
    assert np.load(tmp_path / "real.npy").shape == (2, 2)
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "m.npy")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        spmul.write_matrix(pipe, np.eye(2))
        assert end.read() == npy(np.eye(2))
    assert pipe.is_fifo()


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(spmul.Error, match=r"m\.csv.*\.mtx"):
        spmul.write_matrix(tmp_path / "m.csv", np.eye(2))
    assert not list(tmp_path.iterdir())
