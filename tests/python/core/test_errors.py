"""A bad argument gets an error that names it, before anything is written."""

import sys

import numpy as np
import pytest
import torch

import spmul
from places import CUDA, NUMPY, TORCH, assert_equal, tiled
from spmul import ArgumentError, DeviceError, DTypeError


class Layer:
    """A right call, which each test spoils in one way."""

    def __init__(self, place):
        self.place = place
        self.w = place.pack(tiled([1, 0, 1, 0], 8, 8), np.float16)
        self.x, self.out = self.ones(4, 8), self.ones(4, 8)

    def ones(self, *shape, dtype=np.float16):
        return self.place.put(np.ones(shape), dtype)

    def linear(self, **changes):
        return spmul.linear(**{"x": self.x, "w": self.w, "out": self.out, **changes})

    def matmul(self, **changes):
        return spmul.matmul(**{"a": self.x, "b": self.w.T, "out": self.out, **changes})


MISTAKES = [
    (lambda s: s.linear(x=s.ones(4, 9)), ArgumentError, r"x is \[4, 9\].*expected 8 columns"),
    (lambda s: s.linear(x=s.ones()), ArgumentError, r"x is \[\]"),
    (lambda s: s.linear(x=s.ones(4, 8, dtype=np.float32)), DTypeError, "x has type float32.*float16"),
    (lambda s: s.linear(x=[[1.0] * 8] * 4), DTypeError, "x is a list"),
    (lambda s: s.linear(x=None), DTypeError, "x is a NoneType"),
    (lambda s: s.linear(w=s.ones(8, 8)), DTypeError, "w is a .*compress"),
    (lambda s: s.linear(w=s.w.T), ArgumentError, "ungrouped axis"),
    (lambda s: s.linear(bias=s.ones(7)), ArgumentError, r"bias is \[7\].*\[4, 8\]"),
    (lambda s: s.linear(bias=s.ones(8, dtype=np.complex64)), DTypeError, "bias has type complex64"),
    (lambda s: s.linear(bias="1"), DTypeError, "bias is a str"),
    (lambda s: s.linear(bias=10**400), ArgumentError, "bias is too large for float32"),
    (lambda s: s.linear(bias=-1e39), ArgumentError, "bias is too large.*3.4e38"),
    (lambda s: s.linear(bias=np.complex64(1j)), DTypeError, "bias is a numpy.complex64"),
    (lambda s: s.linear(weight_scale=1e39), ArgumentError, "weight_scale is too large"),
    (lambda s: s.linear(bias=s.out[0]), ArgumentError, "out overlaps bias"),
    (lambda s: s.linear(weight_scale=s.ones(4)), ArgumentError, r"weight_scale is \[4\]"),
    (lambda s: s.linear(input_scale=s.ones(8)), ArgumentError, r"input_scale is \[8"),
    (lambda s: s.linear(activation="swish"), ArgumentError, "activation is 'swish'.*'silu'"),
    (lambda s: s.linear(activation=["relu"]), ArgumentError, "activation is"),
    (lambda s: s.linear(kernel="fastest"), ArgumentError, "kernel is 'fastest'.*'narrow'"),
    (lambda s: s.linear(plan="{}"), DTypeError, "plan is a str"),
    (lambda s: s.linear(out_dtype="half-float"), DTypeError, "out_dtype is half-float"),
    (lambda s: s.linear(out_dtype="fp32"), DTypeError, "out has type float16, but out_dtype is float32"),
    (lambda s: s.linear(out=None, out_dtype="int8"), DTypeError, "gives fp16 or fp32"),
    (lambda s: s.linear(out=s.out[:3]), ArgumentError, r"out is \[3, 8\]; expected \[4, 8\]"),
    (lambda s: s.linear(x=s.out), ArgumentError, "out overlaps x"),
    (lambda s: s.matmul(b=s.w), ArgumentError, "ungrouped axis"),
    (lambda s: s.matmul(a=s.w.T, b=s.ones(8, 8)), ArgumentError, "ungrouped axis"),
    (lambda s: s.matmul(a=s.w), DTypeError, "both"),
    (lambda s: s.matmul(b=s.ones(8, 8)), DTypeError, "sparse"),
    (lambda s: s.matmul(alpha=None), DTypeError, "alpha is None; expected a real number"),
    (lambda s: s.matmul(beta=None, c=s.out), DTypeError, "beta is None; expected a real number"),
    (lambda s: s.matmul(beta=1), ArgumentError, "beta is 1, but there is no c"),
    (lambda s: s.matmul(scratch_bytes=1), ArgumentError, "a 2:4 product needs no scratch"),
    (lambda s: s.matmul(alpha=1j), DTypeError, "alpha is a complex"),
    (lambda s: s.matmul(alpha=s.ones(4, 8)), ArgumentError, r"alpha is \[4, 8\]"),
    (lambda s: s.matmul(beta=1, c=s.out[:1]), ArgumentError, "out overlaps c"),
    (lambda s: spmul.prune(s.ones(8)), ArgumentError, r"\[8\]; expected \[out, in\]"),
    (lambda s: spmul.prune(s.ones(4, 8), method="random"), ArgumentError, "method is 'random'.*'tile'"),
    (lambda s: spmul.prune(s.ones(4, 8), pattern="4:8"), ArgumentError, "pattern is '4:8'.*'2:4'"),
    (lambda s: spmul.compress(s.ones(4, 8, dtype=np.float64)), DTypeError, "fp64; expected fp16"),
    (lambda s: spmul.compress(s.w), DTypeError, "w is a Sparse24"),
    (lambda s: s.w.to("tpu"), ArgumentError, "device is 'tpu'"),
    (lambda s: s.w.to("cuda:99", framework="torch"), DeviceError, "GPU"),
    (lambda s: s.w.to("cpu", framework="jax"), ArgumentError, "framework is 'jax'"),
    (lambda s: spmul.Activation("gelu", upper_bound=6), ArgumentError, "belong to 'relu'"),
    (lambda s: spmul.Activation("relu", scale=10**400), ArgumentError, "scale is too large"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named_and_nothing_is_written(place, mistake, kind, message):
    layer = Layer(place)
    with pytest.raises(kind, match=message):
        mistake(layer)
    assert_equal(layer.out, np.ones((4, 8)))
    assert_equal(layer.linear(), np.full((4, 8), 4))


@pytest.mark.parametrize(
    ("ours", "built_in"),
    [
        (ArgumentError, ValueError),
        (DTypeError, TypeError),
        (DeviceError, RuntimeError),
        (spmul.PatternError, ValueError),
        (spmul.FormatError, ValueError),
        (spmul.OutOfMemoryError, MemoryError),
        (spmul.MissingExtraError, ImportError),
    ],
)
def test_an_error_is_also_the_built_in_one(ours, built_in):
    assert issubclass(ours, spmul.Error) and issubclass(ours, built_in)


def test_numpy_outputs_that_cannot_be_written():
    layer = Layer(NUMPY)
    repeating = np.lib.stride_tricks.as_strided(layer.out, strides=(0, 2))
    for out, message in [
        (np.broadcast_to(layer.out, (4, 8)), "read-only"),
        (layer.out.astype(">f2"), "byte-swapped"),
        (repeating, "overlap one another"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            layer.linear(out=out)
    with pytest.raises(DTypeError, match="masked"):
        layer.linear(x=np.ma.masked_array(layer.x))


def test_tensors_that_are_not_plain_memory():
    layer = Layer(TORCH)
    with pytest.raises(DeviceError, match="meta"):
        layer.linear(x=layer.x.to("meta"))
    with pytest.raises(DTypeError, match="sparse_coo"):
        layer.linear(x=layer.x.to_sparse())


def test_an_overlap_is_found_before_the_first_of_several_launches():
    w = NUMPY.pack(np.zeros((2, 1, 3, 8, 8)), np.float16)
    memory = np.ones((3, 2, 3, 4, 8), np.float16)
    with pytest.raises(ArgumentError, match="out overlaps x"):
        spmul.linear(memory[1, :, :1], w, out=memory[:2])
    assert (memory == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("operand", ["x", "w", "bias", "out"])
def test_operands_on_two_devices(operand):
    layer, other = Layer(CUDA), Layer(TORCH)
    with pytest.raises(DeviceError, match="expected one device"):
        layer.linear(**{operand: getattr(other, operand, other.ones(8))})
    assert_equal(layer.out, np.ones((4, 8)))


def test_running_out_of_memory_is_an_ordinary_error(place):
    layer = Layer(place)
    row = layer.ones(8)
    x = (
        row.expand(2**30, 8)
        if place.framework == "torch"
        else sys.modules[place.framework].broadcast_to(row, (2**30, 8))
    )
    with pytest.raises(spmul.OutOfMemoryError) as caught:
        spmul.linear(x, place.pack(np.zeros((2**17, 8)), np.float16))
    assert isinstance(caught.value, torch.OutOfMemoryError) == (place.framework == "torch")
    assert_equal(layer.linear(), np.full((4, 8), 4))


@pytest.mark.parametrize("make", [spmul.compress, spmul.as_sparse])
@pytest.mark.parametrize("call", [np.asarray, np.count_nonzero, np.prod, np.mean, lambda m: np.dot(np.eye(4), m)])
def test_numpy_does_not_take_a_sparse_object_for_one_element(make, call):
    with pytest.raises(TypeError):
        call(make(np.eye(4, dtype=np.float32)))


def test_a_message_spells_out_control_characters():
    assert str(spmul.FormatError("tensor '\x1b[2J' is missing")) == "tensor '\\x1b[2J' is missing"
