"""The drop-in's version, names and log, and what it does with no GPU."""

import ctypes
import os
import re
import subprocess
import sys
from ctypes import byref, c_int32

import pytest
from cusparselt_client import INVALID_VALUE, NOT_INITIALIZED, CallError, Client, Host

from spmul.compat._dropin import PATH

# A handle, a descriptor whose ld is too small, and then a call that needs a GPU.
SCRIPT = """
import ctypes, os, sys
library, handle, matrix = ctypes.CDLL(sys.argv[1]), ctypes.create_string_buffer(512), ctypes.create_string_buffer(512)
data, size = ctypes.create_string_buffer(8192), ctypes.c_int64(64)
statuses = [library.cusparseLtInit(handle)]
for ld in ctypes.c_int64(48), size:
    statuses.append(library.cusparseLtStructuredDescriptorInit(handle, matrix, size, size, ld, 16, 2, 2, 0))
statuses.append(library.cusparseLtSpMMAPrune2(handle, matrix, 1, 0, data, data, 0, None))
print(*statuses, os.getpid())
"""
BAD_LD = r"\[[\d :-]+\]\[spmul\]\[\d+\]\[Error\]\[cusparseLtStructuredDescriptorInit\] ld is 48; expected at least 64"


def run_without_gpu(**variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUSPARSELT_")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", **{f"CUSPARSELT_LOG_{k}": str(v) for k, v in variables.items()}}
    arguments = [sys.executable, "-S", "-c", SCRIPT, PATH]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)


def test_the_version_is_that_of_the_interface(on_host):
    values = [c_int32(-1) for _ in range(4)]
    on_host.call("GetVersion", byref(values[3]))
    for part in range(3):
        on_host.check("GetProperty", part, byref(values[part]))
    assert [value.value for value in values] == [0, 8, 1, 801]


def test_statuses_have_names(on_host):
    name, text = on_host.library.cusparseLtGetErrorName, on_host.library.cusparseLtGetErrorString
    name.restype = text.restype = ctypes.c_char_p
    assert (name(10), text(10)) == (b"CUSPARSE_STATUS_NOT_SUPPORTED", b"operation not supported")
    assert name(-1) == text(12) == b"unrecognized error code"


def test_an_unknown_device_is_refused(monkeypatch):
    monkeypatch.setenv("SPMUL_DROPIN_DEVICE", "gpu")
    with pytest.raises(CallError) as caught:
        Client(PATH, Host())
    assert caught.value.status == INVALID_VALUE


def test_with_no_gpu_objects_work_and_a_call_on_data_says_what_is_missing():
    done = run_without_gpu()
    assert done.stdout.split()[:4] == ["0", str(INVALID_VALUE), "0", str(NOT_INITIALIZED)]
    bad_argument, no_gpu = done.stderr.splitlines()
    assert re.fullmatch(BAD_LD, bad_argument)
    assert re.search("without CUDA|driver", no_gpu)


@pytest.mark.parametrize(
    ("variables", "topics"),
    [
        ({"LEVEL": 0}, set()),
        ({"LEVEL": 1}, {"Error"}),
        ({"LEVEL": 4}, {"Error", "Info"}),
        ({"LEVEL": 99}, {"Error", "Info", "Api"}),
        ({"LEVEL": 1, "MASK": 16}, {"Api"}),
    ],
)
def test_the_level_or_the_mask_chooses_what_goes_to_stdout(variables, topics):
    done = run_without_gpu(**variables)
    assert set(re.findall(r"\[spmul\]\[\d+\]\[(\w+)\]", done.stdout)) == topics
    assert bool(re.search(BAD_LD, done.stdout)) == ("Error" in topics)
    assert done.stderr == ""


def test_the_log_goes_to_a_file_named_for_the_process(tmp_path):
    process = run_without_gpu(LEVEL=4, FILE=tmp_path / "%s-%i.log").stdout.split()[-1]
    text = (tmp_path / f"%s-{process}.log").read_text()
    assert re.search(BAD_LD, text)
    assert f"this is spmul's drop-in, {PATH}" in text


def test_a_log_file_that_cannot_be_opened_gives_way_to_stderr(tmp_path):
    assert re.search(BAD_LD, run_without_gpu(LEVEL=1, FILE=tmp_path / "missing" / "log").stderr)
