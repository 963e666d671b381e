"""The drop-in libcusparseLt: where it is, how a process is made to load it, and which one a process would load."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from spmul._core.errors import ArgumentError
from spmul.compat._addresses import LIBRARY_FOLDER

SONAME = "libcusparseLt.so.0"
PATH = LIBRARY_FOLDER / "spmul-dropin" / SONAME

# Prints whether the library was there before it was asked for, and the file that the loader gives for its name.
_ASK_THE_LOADER = f"""
import ctypes, sys
is_preloaded = hasattr(ctypes.CDLL(None), "cusparseLtInit")
found = (ctypes.c_char_p * 4)()
ctypes.CDLL("libdl.so.2").dladdr(ctypes.CDLL("{SONAME}").cusparseLtInit, found)
sys.stdout.buffer.write(b"%d %s" % (is_preloaded, found[0]))
"""


def environment_with_dropin(environment: Mapping[str, str]) -> dict[str, str]:
    """PyTorch finds NVIDIA's library by its full path, so nothing short of a preload comes before it."""

    def first(variable: str, value: object) -> dict[str, str]:
        return {variable: ":".join(filter(None, [str(value), environment.get(variable)]))}

    if re.search("[:;]", str(PATH)):
        raise ArgumentError(f"the loader cannot take a path with a colon or semicolon; install spmul outside {PATH}")
    if " " in str(PATH):  # A space separates the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
        return {**environment, **first("LD_PRELOAD", SONAME), **first("LD_LIBRARY_PATH", PATH.parent)}
    return {**environment, **first("LD_PRELOAD", PATH)}


def pytorchs_library() -> Path | None:
    """The file of NVIDIA's wheel, which PyTorch depends on: in `nvidia/cusparselt/lib` or, later, `nvidia/cu13/lib`."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    return next((path for folder in folders for path in sorted(Path(folder).glob(f"*/lib/{SONAME}"))), None)


def _name_of(path: Path) -> str:
    """A copy of ours is known by the name of the library that it opens."""
    is_ours = path.stat().st_size < 2**24 and b"libspmul.so" in path.read_bytes()
    return f"spmul's, {path}" if is_ours else f"NVIDIA's, {path}"


def describe_choice() -> str:
    """Which libcusparseLt a process started in this environment would load."""
    asked = subprocess.run([sys.executable, "-I", "-S", "-c", _ASK_THE_LOADER], capture_output=True, check=False)
    is_preloaded, _, path = os.fsdecode(asked.stdout).partition(" ")
    found = _name_of(Path(path)) if path else None
    if is_preloaded == "1":
        return f"every process would load {found}, which is preloaded"
    wheel = pytorchs_library()
    choices = [f"PyTorch would load {_name_of(wheel)}"] if wheel else []
    choices.append(f"{'other programs' if wheel else 'a program'} would {f'load {found}' if found else 'find none'}")
    return "; ".join([*choices, "`spmul dropin COMMAND` runs one on spmul's"])
