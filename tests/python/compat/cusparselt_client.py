"""A client of the cuSPARSELt C interface that runs on any library with that interface, and needs no PyTorch."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

NOT_INITIALIZED, INVALID_VALUE, NOT_SUPPORTED = 1, 3, 10
COL, ROW = 1, 2
TILE, STRIP = 0, 1
COMPUTE_32I, COMPUTE_16F, COMPUTE_32F = 0, 1, 2

# The cudaDataType and the NumPy type of each name.
TYPES = {
    "fp32": (0, np.float32),
    "fp64": (1, np.float64),
    "uint8": (8, np.uint8),
    "e2m1": (33, None),
    "fp16": (2, np.float16),
    "int8": (3, np.int8),
    "int32": (10, np.int32),
    "bf16": (14, ml_dtypes.bfloat16),
    "e4m3": (28, ml_dtypes.float8_e4m3fn),
    "e5m2": (29, ml_dtypes.float8_e5m2),
}

# The attributes of each kind of object, in the order of their numbers.
_SCALED = ("a", "b", "c", "d", "d_out")
ATTRIBUTES = {
    "MatDesc": {"num_batches": c_int32, "batch_stride": c_int64},
    "MatmulDesc": {
        "relu": c_int32,
        "relu_upper_bound": c_float,
        "relu_threshold": c_float,
        "gelu": c_int32,
        "gelu_scaling": c_float,
        "alpha_vector": c_int32,
        "beta_vector": c_int32,
        "bias_stride": c_int64,
        "bias": c_void_p,
        "sparse_matrix": c_void_p,
        **{f"{name}_scale_mode": c_int32 for name in _SCALED},
        **{f"{name}_scale": c_void_p for name in _SCALED},
    },
    "MatmulAlg": dict.fromkeys(
        ("config_id", "config_max_id", "search_iterations", "split_k", "split_k_mode", "split_k_buffers"), c_int32
    ),
}


class CallError(Exception):
    def __init__(self, function, status):
        super().__init__(function, status)
        self.function, self.status = function, status


@dataclass(frozen=True)
class Matrix:
    """What a matrix descriptor is told."""

    rows: int
    cols: int
    type: str
    order: int = ROW
    structured: bool = False
    padding: int = 0
    batches: int = 1
    batch_stride: int | None = None
    alignment: int = 16

    @property
    def ld(self):
        return (self.cols if self.order == ROW else self.rows) + self.padding

    @property
    def extent(self):
        return (self.rows if self.order == ROW else self.cols) * self.ld

    @property
    def elements(self):
        return self.batches * max(self.extent, self.batch_stride or 0)

    def view(self, storage):
        """The flat array `storage` as [batches, rows, cols]."""
        step = self.extent if self.batch_stride is None else self.batch_stride
        strides = (step, self.ld, 1) if self.order == ROW else (step, 1, self.ld)
        shape = (self.batches, self.rows, self.cols)
        return np.ndarray(shape, storage.dtype, storage, strides=[stride * storage.itemsize for stride in strides])


@dataclass(frozen=True)
class Product:
    """What a matmul descriptor is told, and how its plan is then used."""

    a: Matrix
    b: Matrix
    c: Matrix
    d: Matrix
    op_a: int = 0
    op_b: int = 0
    compute: int = COMPUTE_32F
    alpha: float = 1
    beta: float = 0
    attributes: dict = field(default_factory=dict)  # A pointer's value is the element type of the data to put there.
    late_attributes: dict = field(default_factory=dict)  # These are set after the plan is made.
    prune_method: int = STRIP
    by_descriptor: bool = False  # Use the functions whose names end in 2.
    in_place: bool = False
    search: bool = False

    @property
    def side(self):
        return "a" if self.a.structured else "b"

    @property
    def weight(self):
        return getattr(self, self.side)

    @property
    def weight_op(self):
        return self.op_a if self.a.structured else self.op_b


def new_object():
    """Zeroed storage for any of the five objects."""
    return (ctypes.c_longdouble * 32)()


class Host:
    """Memory for the drop-in's CPU mode."""

    def __init__(self):
        self._buffers = []

    def upload(self, array):
        self._buffers.append(buffer := np.zeros(array.nbytes + 16, np.uint8))
        buffer[: array.nbytes] = array.reshape(-1).view(np.uint8)
        return c_void_p(buffer.ctypes.data)

    def download(self, address, like):
        return np.frombuffer(bytearray(ctypes.string_at(address, like.nbytes)), like.dtype).reshape(like.shape)

    def new_stream(self):
        return c_void_p()

    def wait(self):
        pass


class Gpu:
    """Memory on the first GPU, through the driver."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, function, *arguments):
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} returned {status}")

    def upload(self, array):
        address = c_void_p()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(array.nbytes, 1)))
        self._call("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return address

    def download(self, address, like):
        array = np.empty_like(like)
        self.wait()
        self._call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), address, c_size_t(array.nbytes))
        return array

    def new_stream(self):
        stream = c_void_p()
        self._call("cuStreamCreate", byref(stream), 0)
        return stream

    def wait(self):
        self._call("cuCtxSynchronize")


class Client:
    """A library, a handle of it, and the memory that it works on."""

    def __init__(self, path, memory):
        self.library, self.memory = ctypes.CDLL(str(path)), memory
        self.handle = new_object()
        self.check("Init", self.handle)

    def status(self, function, *arguments):
        return getattr(self.library, f"cusparseLt{function}")(*arguments)

    def check(self, function, *arguments):
        if status := self.status(function, *arguments):
            raise CallError(function, status)

    def call(self, function, *arguments):
        self.check(function, self.handle, *arguments)

    def _attribute(self, verb, target, name, *value):
        kind, table = next((kind, table) for kind, table in ATTRIBUTES.items() if name in table)
        data = table[name](*value)
        self.call(f"{kind}{verb}Attribute", target, list(table).index(name), byref(data), c_size_t(ctypes.sizeof(data)))
        return data.value

    def set(self, target, name, value):
        self._attribute("Set", target, name, value)

    def get(self, target, name):
        return self._attribute("Get", target, name)

    def describe(self, matrix):
        descriptor = new_object()
        layout = (
            *map(c_int64, (matrix.rows, matrix.cols, matrix.ld)),
            matrix.alignment,
            TYPES[matrix.type][0],
            matrix.order,
        )
        if matrix.structured:
            self.call("StructuredDescriptorInit", descriptor, *layout, 0)
        else:
            self.call("DenseDescriptorInit", descriptor, *layout)
        if matrix.batches != 1:
            self.set(descriptor, "num_batches", matrix.batches)
        if matrix.batch_stride is not None:
            self.set(descriptor, "batch_stride", matrix.batch_stride)
        return descriptor


class Plan:
    """The objects of one product. `attributes` are set on the matmul descriptor as they are."""

    def __init__(self, client, product, attributes=()):
        self.a, self.b, self.c, self.d = map(client.describe, (product.a, product.b, product.c, product.d))
        self.weight = getattr(self, product.side)
        self.matmul, self.selection, self.plan = new_object(), new_object(), new_object()
        operands = (self.a, self.b, self.c, self.d)
        client.call("MatmulDescriptorInit", self.matmul, product.op_a, product.op_b, *operands, product.compute)
        for name, value in dict(attributes).items():
            client.set(self.matmul, name, value)
        client.call("MatmulAlgSelectionInit", self.selection, self.matmul, 0)
        client.call("MatmulPlanInit", self.plan, self.matmul, self.selection)
