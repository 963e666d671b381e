"""Questions about statuses and attributes that can be put to either library, each as (function, case)."""

import itertools
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
from cusparselt_client import ATTRIBUTES, COL, ROW, STRIP, TYPES, Matrix, Plan, new_object
from cusparselt_products import batched, changed, product


def right_calls(client):
    """The arguments of each function by name, on objects of their own."""
    objects = Plan(client, product())
    handle = new_object()
    client.check("Init", handle)
    a, b, c, flag, packed, scratch, workspace = (client.memory.upload(np.zeros(1 << 16, np.uint8)) for _ in range(7))
    client.call("SpMMACompress", objects.plan, a, packed, scratch, None)
    layout = {"rows": c_int64(64), "cols": c_int64(64), "ld": c_int64(64), "alignment": 16, "type": 2, "order": ROW}
    sizes = {"size": byref(c_size_t()), "scratch_size": byref(c_size_t())}
    matmul, plan = {"matmul": objects.matmul}, {"plan": objects.plan}
    sparse = {"matrix": objects.a, "is_sparse_a": 1, "op": 0}
    prune = {"input": a, "output": a, "method": STRIP, "stream": None}
    check = {"input": a, "flag": flag, "stream": None}
    compress = {"input": a, "output": packed, "scratch": scratch, "stream": None}
    multiply = {"alpha": byref(c_float(1)), "a": packed, "b": b, "beta": byref(c_float(1)), "c": c, "d": c}
    multiply |= {"workspace": workspace, "streams": None, "stream_count": 0}
    operands = {"op_a": 0, "op_b": 1, "a": objects.a, "b": objects.b, "c": objects.c, "d": objects.d, "compute": 2}
    calls = {
        "Destroy": {},
        "GetVersion": {"version": byref(c_int32())},
        "DenseDescriptorInit": {"result": new_object(), **layout},
        "StructuredDescriptorInit": {"result": new_object(), **layout, "sparsity": 0},
        "MatmulDescriptorInit": {"result": new_object(), **operands},
        "MatmulAlgSelectionInit": {"result": new_object(), **matmul, "algorithm": 0},
        "MatmulPlanInit": {"result": new_object(), **matmul, "selection": objects.selection},
        "MatmulGetWorkspace": {**plan, "size": byref(c_size_t())},
        "Matmul": plan | multiply,
        "MatmulSearch": plan | multiply,
        "SpMMAPrune": matmul | prune,
        "SpMMAPrune2": sparse | prune,
        "SpMMAPruneCheck": matmul | check,
        "SpMMAPruneCheck2": sparse | check,
        "SpMMACompressedSize": plan | sizes,
        "SpMMACompressedSize2": {"matrix": objects.a, **sizes},
        "SpMMACompress": plan | compress,
        "SpMMACompress2": sparse | compress,
    }
    owners = {"MatDesc": {"matrix": objects.a}, "MatmulDesc": matmul, "MatmulAlg": {"selection": objects.selection}}
    for kind, owner in owners.items():
        for verb in ("Set", "Get"):
            calls[f"{kind}{verb}Attribute"] = {**owner, "attribute": 0, "data": byref(c_int32(1)), "bytes": c_size_t(4)}
    return {name: {"handle": handle, **arguments} for name, arguments in calls.items()} | {
        "Init": {"result": new_object()},
        "GetProperty": {"property": 0, "value": byref(c_int32())},
        "MatDescriptorDestroy": {"matrix": objects.a},
        "MatmulAlgSelectionDestroy": {"selection": objects.selection},
        "MatmulPlanDestroy": plan,
    }


def spoilt_call(client, case):
    """The status of `function` with one argument spoilt. `fault` is a number to pass, or one of the words below."""
    function, argument, fault = case
    calls = right_calls(client)
    arguments = calls[function]
    right = arguments[argument]
    if fault == "null":
        arguments[argument] = None
    elif fault == "uninitialised":
        arguments[argument] = new_object()
    elif fault == "misaligned":
        arguments[argument] = c_void_p(right.value + 2)
    elif fault == "dense":
        arguments[argument] = calls["MatmulDescriptorInit"]["b"]
    elif fault == "destroyed":
        destroyers = {"handle": "", "plan": "MatmulPlan", "selection": "MatmulAlgSelection"}
        client.check(destroyers.get(argument, "MatDescriptor") + "Destroy", right)
    else:
        arguments[argument] = type(right)(fault)
    return client.status(function, *arguments.values())


_OBJECT, _DATA = ("null", "uninitialised"), ("null", "misaligned")
_WEIGHT = {"matrix": (*_OBJECT, "destroyed", "dense"), "is_sparse_a": (2,), "op": (2, 9)}
_LAYOUT = {"result": ("null",), "rows": (0, -64), "cols": (0, -64), "ld": (0, 32), "type": (99,), "order": (0, 3)}
_MULTIPLY = {
    "plan": (*_OBJECT, "destroyed"),
    **dict.fromkeys(("alpha", "beta", "workspace"), ("null",)),
    **dict.fromkeys("abcd", _DATA),
    "stream_count": (-1, 1),
}
_PRUNE = {"input": _DATA, "output": _DATA, "method": (2,)}
_CHECK = {"input": _DATA, "flag": ("null",)}
_SIZES = {"size": ("null",), "scratch_size": ("null",)}
_COMPRESS = {"input": _DATA, "output": _DATA, "scratch": ("null",)}
_ATTRIBUTE = {"attribute": (-1, 20), "data": ("null",), "bytes": (0, 8)}

# The ways to spoil each argument of each function. Every handle is spoilt too.
_FAULTS = {
    "Destroy": {},
    "GetVersion": {"version": ("null",)},
    "DenseDescriptorInit": _LAYOUT,
    "StructuredDescriptorInit": {**_LAYOUT, "sparsity": (1,)},
    "MatmulDescriptorInit": {
        "result": ("null",),
        **dict.fromkeys(("op_a", "op_b"), (2, 9)),
        **dict.fromkeys("abcd", (*_OBJECT, "destroyed")),
        "compute": (-1, 3),
    },
    "MatmulAlgSelectionInit": {"result": ("null",), "matmul": _OBJECT, "algorithm": (1,)},
    "MatmulPlanInit": {"result": ("null",), "matmul": _OBJECT, "selection": (*_OBJECT, "destroyed")},
    "MatmulGetWorkspace": {"plan": (*_OBJECT, "destroyed"), "size": ("null",)},
    "Matmul": _MULTIPLY,
    "MatmulSearch": {"plan": _OBJECT, "a": ("null",), "alpha": ("null",)},
    "SpMMAPrune": {"matmul": _OBJECT, **_PRUNE},
    "SpMMAPrune2": _WEIGHT | _PRUNE,
    "SpMMAPruneCheck": {"matmul": _OBJECT, **_CHECK},
    "SpMMAPruneCheck2": _WEIGHT | _CHECK,
    "SpMMACompressedSize": {"plan": _OBJECT, **_SIZES},
    "SpMMACompressedSize2": {"matrix": _WEIGHT["matrix"], **_SIZES},
    "SpMMACompress": {"plan": _OBJECT, **_COMPRESS},
    "SpMMACompress2": _WEIGHT | _COMPRESS,
    **{
        f"{kind}{verb}Attribute": {owner: _OBJECT, **_ATTRIBUTE}
        for kind, owner in {"MatDesc": "matrix", "MatmulDesc": "matmul", "MatmulAlg": "selection"}.items()
        for verb in ("Set", "Get")
    },
}
_FAULTS_WITHOUT_HANDLE = {
    "Init": {"result": ("null",)},
    "GetProperty": {"property": (-1, 3), "value": ("null",)},
    "MatDescriptorDestroy": {"matrix": (*_OBJECT, "destroyed")},
    "MatmulAlgSelectionDestroy": {"selection": (*_OBJECT, "destroyed")},
    "MatmulPlanDestroy": {"plan": (*_OBJECT, "destroyed")},
}


def _spoilt_calls():
    with_handle = {function: {"handle": (*_OBJECT, "destroyed"), **faults} for function, faults in _FAULTS.items()}
    for function, arguments in (with_handle | _FAULTS_WITHOUT_HANDLE).items():
        for argument, faults in arguments.items():
            for fault in faults:
                yield f"call-{function}-{argument}-{fault}", (spoilt_call, (function, argument, fault))


def describe(client, matrix):
    client.describe(matrix)
    return 0


def _matrices():
    for type_name, structured in itertools.product(TYPES, (False, True)):
        name = f"matrix-{type_name}-{'structured' if structured else 'dense'}"
        for size in (2, 4, 8, 16, 32):
            yield f"{name}-rows-{size}", Matrix(64 + size, 64, type_name, ROW, structured)
            yield f"{name}-cols-{size}", Matrix(64, 64 + size, type_name, ROW, structured, 64 - size)
            yield f"{name}-ld-{size}", Matrix(64, 64, type_name, ROW, structured, size)
    for alignment in (0, 8, 24, 32, 48, 256):
        yield f"matrix-alignment-{alignment}", Matrix(64, 64, "fp16", alignment=alignment)
    for rows, cols in (2**20, 16), (2**21, 16), (16, 2**21), (2**16, 2**15), (2**16, 2**16), (2**31, 16):
        yield f"matrix-of-{rows}x{cols}", Matrix(rows, cols, "fp16")
    for batches in (-1, 0, 2**16, 2**31 - 1):
        yield f"matrix-batches-{batches}", Matrix(64, 64, "fp16", batches=batches)
    for stride in (-1, 0, 8, 4095, 4096, 4097):
        yield f"matrix-stride-{stride}", Matrix(64, 64, "fp16", batches=2, batch_stride=stride)


def plan(client, case):
    Plan(client, case, case.attributes)
    return 0


def _plans():
    base = product()
    yield "both-structured", changed(base, "b", structured=True)
    yield "none-structured", changed(base, "a", structured=False)
    for name in ("a", "b", "c", "d", "cd"):
        yield f"{name}-more-rows", changed(base, name, rows=128)
        yield f"{name}-more-cols", changed(base, name, cols=192)
        yield f"{name}-other-type", changed(base, name, type="fp16")
        yield f"{name}-one-batch", changed(batched(base), name, batches=1)
        yield f"{name}-two-batches", changed(batched(base), name, batches=2)
    for name in "cd":
        yield f"{name}-structured", changed(base, name, structured=True)
        yield f"{name}-other-order", changed(base, name, order=COL)
        yield f"{name}-other-ld", changed(base, name, padding=16)
    for (ab, c), compute in itertools.product(
        [("bf16",) * 2, ("int8",) * 2, ("int32",) * 2, ("e4m3", "fp16")], range(3)
    ):
        yield f"{ab}-compute-{compute}", product(ab, c, compute=compute)
    yield "int8-c-int32-d-int8", product("int8", "int32", "int8")
    yield "e4m3-by-columns", product("e4m3", "bf16", ops=(0, 0))
    for mode in (2, 3):
        yield f"block-scale-{mode}", product("e4m3", "bf16", attributes={"a_scale_mode": mode, "b_scale_mode": mode})


def _owner(objects, attribute):
    owners = {"MatDesc": objects.a, "MatmulDesc": objects.matmul, "MatmulAlg": objects.selection}
    return next(owners[kind] for kind, table in ATTRIBUTES.items() if attribute in table)


def attribute_value(client, case):
    """What an attribute reads as, after it is set to the value, if the case has one."""
    types, attribute, *value = case
    owner = _owner(Plan(client, product(*types)), attribute)
    if value:
        client.set(owner, attribute, *value)
    return {"value": client.get(owner, attribute)}


def _attributes():
    values = {c_int32: (-1, 0, 1, 2, 3, 6, 7, 1000), c_int64: (-1, 0, 1, 1 << 20), c_float: (-1, 2), c_void_p: (2, 256)}
    for types in ("bf16",), ("int8",):
        for attribute, kind in itertools.chain(*(table.items() for table in ATTRIBUTES.values())):
            yield f"{types[0]}-{attribute}-default", (types, attribute)
            for value in values[kind]:
                yield f"{types[0]}-{attribute}-{value}", (types, attribute, value)


QUESTIONS = {
    **dict(_spoilt_calls()),
    **{name: (describe, case) for name, case in _matrices()},
    **{f"plan-{name}": (plan, case) for name, case in _plans()},
    **{f"attribute-{name}": (attribute_value, case) for name, case in _attributes()},
}
