"""explain, tune, Plan and the log."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import spmul
from places import CUDA, NUMPY, assert_equal, integers, pruned


def layer(place, rng, tokens=16):
    w, x = pruned(rng, 256, 512), integers(rng, tokens, 512)
    return place.put(x, np.float16), place.pack(w, np.float16), x @ w.T


def test_a_plan_survives_json_and_pickle(machine, rng):
    x, w, expected = layer(machine, rng)
    plan = spmul.tune(x, w)
    assert (plan.microseconds is not None) == machine.is_gpu
    for loaded in (spmul.Plan.from_json(json.dumps(json.loads(plan.to_json()))), pickle.loads(pickle.dumps(plan))):
        assert loaded == plan
        assert_equal(spmul.linear(x, w, plan=loaded), expected)


def test_a_plan_is_safe_with_other_shapes(machine, rng):
    plan = spmul.tune(*layer(machine, rng)[:2])
    x, w, expected = layer(machine, rng, tokens=333)
    assert_equal(spmul.linear(x, w, plan=plan), expected)


@pytest.mark.parametrize(("field", "reason"), [("spmul_release", "made by spmul"), ("multiprocessors", "another")])
def test_a_plan_from_elsewhere_warns_and_falls_back(machine, rng, field, reason):
    x, w, expected = layer(machine, rng)
    fields = json.loads(spmul.tune(x, w).to_json())
    fields[field] += 1
    with pytest.warns(spmul.PlanWarning, match=reason):
        assert_equal(spmul.linear(x, w, plan=spmul.Plan.from_json(json.dumps(fields))), expected)


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"spmul_release": 1.5}', '{"spmul_release": 1}\0', "é"])
def test_text_that_is_no_plan(text):
    with pytest.raises(spmul.ArgumentError, match="plan"):
        spmul.Plan.from_json(text)


@pytest.mark.gpu
def test_a_kernel_can_be_forced(rng, monkeypatch):
    x, w, _ = layer(CUDA, rng)
    assert spmul.explain(x, w, kernel="mma").startswith("mma")
    monkeypatch.setenv("SPMUL_KERNEL", "mma")
    assert spmul.explain(x, w).startswith("mma")


@pytest.fixture
def messages():
    received = []
    spmul.set_log("info", lambda *message: received.append(message))
    yield received
    spmul.set_log("off")


def test_the_log_names_each_products_kernel_and_each_failure(machine, rng, messages):
    x, w, _ = layer(machine, rng)
    kernel = spmul.explain(x, w)
    spmul.linear(x, w)
    with pytest.raises(spmul.DTypeError):
        spmul.linear(x, w, out_dtype="int8")
    assert [level for level, _ in messages] == ["info", "error"]
    assert kernel in messages[0][1] and "int8" in messages[1][1]


def test_a_failing_log_callback_does_not_spoil_the_product(rng, messages, monkeypatch):
    x, w, expected = layer(NUMPY, rng)
    monkeypatch.setattr(sys, "unraisablehook", messages.append)
    spmul.set_log("info", lambda *_: 1 / 0)
    assert_equal(spmul.linear(x, w), expected)
    assert messages[0].exc_type is ZeroDivisionError


def test_the_variable_sends_the_log_to_stderr():
    program = "import numpy, spmul; spmul.compress(numpy.eye(4, dtype='f4')) @ numpy.ones(4, 'f4')"
    environment = {**os.environ, "SPMUL_LOG": "info"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert "[spmul info] fp32 weight [4, 4]" in done.stderr


@pytest.mark.filterwarnings("ignore::spmul.PlanWarning")
def test_an_edited_plan_is_refused_or_harmless(machine, rng):
    x, w, expected = layer(machine, rng)
    fields = json.loads(spmul.tune(x, w).to_json())
    for field, value in itertools.product(fields, (-(2**31), -1, 0, 1, 3, 7, 64, 2**31 - 1)):
        text = json.dumps({**fields, field: value})
        assert_equal(spmul.linear(x, w, plan=spmul.Plan.from_json(text)), expected)
        with pytest.raises(spmul.ArgumentError):
            spmul.Plan.from_json(text[: rng.integers(len(text))])
