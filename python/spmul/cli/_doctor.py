"""`spmul doctor`."""

import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer
from rich.table import Table
from rich.text import Text

import spmul
from spmul._core.arrays import Type, destination, library_named, move
from spmul._core.extras import install_command, is_installed
from spmul._core.machine import build_info, gpu_info
from spmul.cli._options import describe_device
from spmul.cli._terminal import results, size_text
from spmul.compat._dropin import describe_choice

_PACKAGES = {
    "torch": "GPU memory, spmul.torch and spmul bench",
    "cupy": "GPU memory without PyTorch",
    "scipy": "general sparse matrices",
    "transformers": "spmul prune, recover, eval, generate and convert",
    "vllm": "serving",
    "matplotlib": "spmul bench --plot",
}
_TRIALS = [(Type.float16, 1), (Type.float16, 1024), (Type.int8, 16), (Type.float8_e4m3fn, 16), (Type.float32, 16)]
_WRONG = "WRONG RESULT"


def _cuda_release(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _hardware() -> Iterator[tuple[str, str]]:
    build = build_info()
    yield "spmul", f"{spmul.__version__} in {Path(spmul.__file__).parent}, Python {platform.python_version()}"
    for_gpus = f"{_cuda_release(build.cuda_toolkit)}, for {build.cuda_architectures}"
    yield "built with", for_gpus if build.cuda_toolkit else "no CUDA"
    yield "processor", describe_device("cpu")
    if build.cuda_toolkit:
        yield "driver", f"for {_cuda_release(build.cuda_driver)}" if build.cuda_driver else "none"
    for index in range(max(build.cuda_devices, 1)):
        try:
            gpu = gpu_info(index)
        except spmul.Error as error:
            yield "GPU", str(error)
            continue
        capability = f"compute capability {gpu.compute_capability / 10}"
        yield f"cuda:{index}", f"{gpu.name}, {capability}, {gpu.multiprocessors} SMs, {size_text(gpu.memory_bytes)}"
    yield "cuSPARSELt", describe_choice()


def _packages() -> Iterator[tuple[str, str]]:
    for package, use in _PACKAGES.items():
        if not is_installed(package):
            yield package, f"missing; for {use}: {install_command(package)}"
            continue
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # CuPy's distributions have other names.
            yield package, "installed"


def _try_product(device: str, framework: str, element: Type, tokens: int) -> str:
    """Runs a product that every type computes exactly, and names its kernel."""
    library, gpu = destination(library_named("numpy"), device, framework)
    rng = np.random.default_rng(0)
    w, x = spmul.prune(rng.integers(-2, 3, (256, 256)).astype(np.float32)), rng.integers(-2, 3, (tokens, 256))
    packed = spmul.compress(move(w.astype(element.numpy), library, gpu))
    inputs = move(x.astype(element.numpy), library, gpu)
    is_right = np.array_equal(library.to_numpy(spmul.linear(inputs, packed, out_dtype=Type.float32)), x @ w.T)
    return f"{'right' if is_right else _WRONG}, by {spmul.explain(inputs, packed)}"


def _kernels() -> Iterator[tuple[str, str]]:
    framework = "cupy" if is_installed("cupy") and not is_installed("torch") else "torch"
    gpus = [(f"cuda:{index}", framework) for index in range(build_info().cuda_devices)]
    for device, holder in [("cpu", "numpy"), *gpus]:
        for element, tokens in _TRIALS:
            try:
                outcome = _try_product(device, holder, element, tokens)
            except spmul.Error as error:
                outcome = f"cannot run: {error}"
            yield f"{device} {element} n={tokens}", outcome


def doctor() -> None:
    """Show what was built, what was found, which kernels will run, and what to do about anything missing."""
    sections = {"Build and machine": _hardware(), "Optional packages": _packages(), "Trial products": _kernels()}
    is_sound = True
    for title, lines in sections.items():
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for label, text in lines:
            grid.add_row(f"  {label}", Text(text))
            is_sound &= not text.startswith(_WRONG)
        results.print(Text(title, "bold"), grid, "")
    if not is_sound:
        raise typer.Exit(1)
