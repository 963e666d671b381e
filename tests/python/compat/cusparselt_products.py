"""Random products over types, layouts, sides, batches and epilogues, and how to run one on a library."""

import itertools
from ctypes import byref, c_float, c_size_t
from dataclasses import replace

import numpy as np
from cusparselt_client import COL, COMPUTE_16F, COMPUTE_32F, COMPUTE_32I, ROW, STRIP, TILE, TYPES, Matrix, Plan, Product

VECTOR_LENGTH = 2048  # Enough for a value a row in every batch.


def product(ab="bf16", c=None, d=None, *, side="a", orders=(ROW, ROW, ROW), ops=(0, 1), padding=0, **options):
    """By default K is contiguous in both inputs, which every type accepts."""
    m, n, k = options.pop("sizes", (64, 96, 160))
    c = c or ab
    options.setdefault("compute", COMPUTE_32I if ab == "int8" else COMPUTE_32F)
    return Product(
        Matrix(*((k, m) if ops[0] else (m, k)), ab, orders[0], side == "a", padding),
        Matrix(*((n, k) if ops[1] else (k, n)), ab, orders[1], side == "b", padding),
        Matrix(m, n, c, orders[2], False, padding),
        Matrix(m, n, d or c, orders[2], False, padding),
        *ops,
        **options,
    )


def changed(base, names, **changes):
    """`base` with the same changes to each of the matrices that `names` spells."""
    return replace(base, **{name: replace(getattr(base, name), **changes) for name in names})


def batched(base, gap=0, shared=""):
    for name in "abcd":
        stride = 0 if name in shared else getattr(base, name).extent + gap
        base = changed(base, name, batches=3, batch_stride=stride)
    return base


def _layouts():
    letters = {ROW: "r", COL: "c"}
    for ab, side, *orders in itertools.product(("bf16", "int8"), "ab", *[(ROW, COL)] * 3):
        for ops in itertools.product((0, 1), repeat=2):
            name = f"layout-{ab}-{side}-{''.join(map(letters.get, orders))}-{'NT'[ops[0]]}{'NT'[ops[1]]}"
            options = {"padding": 32 * ops[0], "by_descriptor": orders[2] == COL, "prune_method": (TILE, STRIP)[ops[1]]}
            yield name, product(ab, "int32" if ab == "int8" else ab, side=side, orders=orders, ops=ops, **options)


def _sizes():
    for sizes in (16, 8, 16), (528, 24, 1040), (144, 520, 272), (1024, 8, 2048):
        for name, ops in ("linear", (0, 1)), ("mm", (0, 0)):
            yield f"size-{'x'.join(map(str, sizes))}-{name}", product(sizes=sizes, ops=ops, attributes={"bias": "bf16"})
    for ab, sizes in itertools.product(("int8", "e4m3"), [(32, 16, 32), (544, 48, 1056), (160, 528, 288)]):
        yield f"size-{'x'.join(map(str, sizes))}-{ab}", product(ab, "bf16", sizes=sizes)


def _types():
    inputs = ("fp16", "bf16", "fp32", "int8", "e4m3", "e5m2")
    for ab, c in itertools.product(inputs, (*inputs, "int32")):
        yield f"type-{ab}-{c}", product(ab, c, alpha=0.125, beta=0.5, prune_method=TILE)
    for ab, c, d in itertools.product(("e4m3", "e5m2"), ("fp16", "bf16", "fp32"), ("e4m3", "e5m2")):
        yield f"type-{ab}-{c}-{d}", product(ab, c, d, alpha=16, beta=0.5)
    yield "type-e4m3-by-e5m2", changed(product("e4m3", "bf16"), "b", type="e5m2")
    yield "type-fp16-summed-in-fp16", product("fp16", compute=COMPUTE_16F)
    yield "type-fp32-strip", product("fp32")


def _epilogues():
    pairs = [("fp16", "fp16"), ("bf16", "bf16"), ("e4m3", "bf16"), ("e4m3", "fp32")]
    pairs += [("int8", c) for c in ("int8", "int32", "fp16", "bf16")]
    for (ab, c), side in itertools.product(pairs, "ab"):
        bias = "fp32" if c.startswith("int") else c
        epilogues = {
            "bias": {"attributes": {"bias": bias}, "beta": 2, "in_place": True},
            "relu": {"attributes": {"relu": 1, "relu_threshold": 0.5, "relu_upper_bound": 7}},
            "gelu": {"attributes": {"gelu": 1}},
            "scaled-gelu": {"attributes": {"gelu": 1, "gelu_scaling": 3, "bias": bias}},
            "alpha-vector": {"attributes": {"alpha_vector": 1}},
            "alpha-vector-and-beta": {"attributes": {"alpha_vector": 1}, "beta": 2},
            "beta-vector": {"attributes": {"alpha_vector": 1, "beta_vector": 1}},
        }
        for name, options in epilogues.items():
            yield f"epilogue-{ab}-{c}-{side}-{name}", product(ab, c, side=side, alpha=0.125, **options)
    corners = {
        "gelu-scaling-alone": {"gelu_scaling": 3},
        "beta-vector-alone": {"beta_vector": 1},
        "gelu-then-relu": {"gelu": 1, "relu": 1, "relu_upper_bound": 7},
        "relu-then-gelu": {"relu": 1, "relu_upper_bound": 7, "gelu": 1},
        "relu-bound-alone": {"relu_upper_bound": 7},
        "negative-threshold": {"relu": 1, "relu_threshold": -5},
    }
    for name, attributes in corners.items():
        yield f"epilogue-{name}", product("int8", alpha=0.125, attributes=attributes)
    yield "epilogue-fp8-output-bias", product("e4m3", "fp16", "e4m3", attributes={"bias": "fp16"})


def _scales():
    for types, name in itertools.product([("bf16",), ("e4m3", "bf16"), ("e4m3", "bf16", "e4m3")], "abcd"):
        pointer, label = {f"{name}_scale": "fp32"}, f"scale-{name}-{'-'.join(types)}"
        yield label, product(*types, beta=1, attributes={f"{name}_scale_mode": 1, **pointer})
        yield f"{label}-without-mode", product(*types, beta=1, attributes=pointer)


def _batches():
    for (ab, c), side in itertools.product((("bf16", "bf16"), ("int8", "int32")), "ab"):
        base, name = product(ab, c, side=side, beta=1), f"batch-{ab}-{side}"
        bias = {"bias": "fp32" if ab == "int8" else ab}
        yield name, batched(replace(base, attributes=bias))
        yield f"{name}-gaps", batched(replace(base, attributes={**bias, "bias_stride": 128}), 128)
        yield f"{name}-by-descriptor", batched(replace(base, by_descriptor=True))
        yield f"{name}-vectors", batched(replace(base, attributes={"alpha_vector": 1, "beta_vector": 1}))
        yield f"{name}-default-stride", changed(base, "abcd", batches=3)
        for shared in ("a", "b", "c", "ab"):
            yield f"{name}-shared-{shared}", batched(base, shared=shared)


def _uses():
    yield "search-int8", product("int8", "int32", search=True)
    yield "search-bf16", product(search=True)
    yield "late-bias", product(late_attributes={"bias": "bf16"})
    yield "late-other-bias", product(attributes={"bias": "bf16"}, late_attributes={"bias": "bf16"})
    yield "late-relu", product(late_attributes={"relu": 1})
    yield "late-bound", product(attributes={"relu": 1}, late_attributes={"relu_upper_bound": 3})


PRODUCTS = dict(itertools.chain(_uses(), _scales(), _batches(), _types(), _epilogues(), _sizes(), _layouts()))


def random_values(rng, count, type_name):
    values = rng.integers(-9, 10, count) if type_name.startswith("int") else rng.standard_normal(count)
    return values.astype(TYPES[type_name][1])


def groups_of(case, storage):
    """The weight in `storage` as [batches, out, groups, group size], without a copy."""
    matrix = case.weight.view(storage)
    if bool(case.weight_op) == case.a.structured:
        matrix = matrix.transpose(0, 2, 1)
    return matrix.reshape(*matrix.shape[:2], -1, 2 if case.weight.type == "fp32" else 4)


def inputs_of(case, seed=0):
    """The same flat arrays in every process. The weight is pruned here, since the libraries may break ties apart."""
    rng = np.random.default_rng(seed)
    inputs = {name: random_values(rng, (m := getattr(case, name)).elements, m.type) for name in "abcd"}
    inputs["unpruned"] = inputs[case.side].copy()
    groups = groups_of(case, inputs[case.side])
    groups[rng.random(groups.shape).argsort(-1) < groups.shape[-1] // 2] = 0
    late = {f"late_{name}": value for name, value in case.late_attributes.items()}
    for name, value in {"alpha": "fp32", "beta": "fp32", **case.attributes, **late}.items():
        if isinstance(value, str):
            inputs[name] = random_values(rng, VECTOR_LENGTH, value)
    return inputs


class Run:
    """The steps of a product, on the inputs of `seed`. Runs may share the objects of one plan."""

    def __init__(self, client, case, seed=0, objects=None):
        self.client, self.case, self.inputs = client, case, inputs_of(case, seed)
        self.memory = {name: client.memory.upload(array) for name, array in self.inputs.items()}
        self.objects = objects or Plan(client, case, self._values_of(case.attributes))
        for name, value in self._values_of(case.late_attributes, "late_").items():
            client.set(self.objects.matmul, name, value)
        self._suffix = "2" if case.by_descriptor else ""

    def _values_of(self, attributes, prefix=""):
        return {k: self.memory[prefix + k].value if isinstance(v, str) else v for k, v in attributes.items()}

    def _weight(self, whole):
        case = self.case
        return (self.objects.weight, int(case.a.structured), case.weight_op) if case.by_descriptor else (whole,)

    def _buffer(self, size):
        return self.client.memory.upload(np.full(size.value, 0xFF, np.uint8))

    def flag(self, before=0):
        """NVIDIA's library only ever sets the flag, so it has to be cleared first."""
        value = np.full(1, before, np.int32)
        flag, weight = self.client.memory.upload(value), self._weight(self.objects.matmul)
        self.client.call(f"SpMMAPruneCheck{self._suffix}", *weight, self.memory["unpruned"], flag, None)
        return int(self.client.memory.download(flag, value)[0])

    def prune(self):
        data, weight = self.memory["unpruned"], self._weight(self.objects.matmul)
        self.client.call(f"SpMMAPrune{self._suffix}", *weight, data, data, self.case.prune_method, None)
        return self.read("unpruned")

    def compress(self, source=None):
        weight, sizes = self._weight(self.objects.plan), (c_size_t(), c_size_t(), c_size_t())
        self.client.call(f"SpMMACompressedSize{self._suffix}", weight[0], byref(sizes[0]), byref(sizes[1]))
        self.client.call("MatmulGetWorkspace", self.objects.plan, byref(sizes[2]))
        packed, scratch, self.memory["workspace"] = map(self._buffer, sizes)
        dense = self.memory[source or self.case.side]
        self.client.call(f"SpMMACompress{self._suffix}", *weight, dense, packed, scratch, None)
        self.memory[self.case.side] = packed
        return sizes[0].value

    def multiply(self, function="Matmul", stream=None):
        case, memory = self.case, self.memory
        has_beta_vector = "beta_vector" in case.attributes
        alpha = memory["alpha"] if has_beta_vector or "alpha_vector" in case.attributes else byref(c_float(case.alpha))
        beta = memory["beta"] if has_beta_vector else byref(c_float(case.beta))
        operands = (alpha, memory["a"], memory["b"], beta, memory["c"], memory["c" if case.in_place else "d"])
        streams = (None, 0) if stream is None else (byref(stream), 1)
        self.client.call(function, self.objects.plan, *operands, memory["workspace"], *streams)

    def read(self, name):
        return self.client.memory.download(self.memory[name], self.inputs[name])

    def result(self):
        return self.read("c" if self.case.in_place else "d")


def run_product(client, case):
    """The output's storage, a pruned copy of a dense weight, and the check's flags before and after that pruning."""
    run = Run(client, case)
    before, pruned, after = run.flag(), run.prune(), run.flag()
    run.compress()
    if case.search:
        run.multiply("MatmulSearch")
    run.multiply()
    return {"d": run.result(), "pruned": pruned, "flags": (before, after)}


def run_compress(client, case):
    """The bytes of the compressed weight."""
    run = Run(client, case)
    size = run.compress()
    return client.memory.download(run.memory[case.side], np.empty(size, np.uint8))
