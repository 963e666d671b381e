"""What was built, and which GPUs there are. spmul/base.h gives the meaning of each field."""

from typing import NamedTuple

from spmul import _native


class BuildInfo(NamedTuple):
    cuda_toolkit: int
    cuda_driver: int
    cuda_devices: int
    cuda_architectures: str
    cpu_threads: int
    cpu_kernels: str


class GpuInfo(NamedTuple):
    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int


def version() -> str:
    release = _native.version()
    return f"{release // 10000}.{release // 100 % 100}.{release % 100}"


def build_info() -> BuildInfo:
    return BuildInfo(**_native.build_info())


def gpu_info(index: int = -1) -> GpuInfo:
    """Of the current GPU by default. Without such a GPU, a DeviceError says what is missing."""
    return GpuInfo(**_native.gpu_info(index))
