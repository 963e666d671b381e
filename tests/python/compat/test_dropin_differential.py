"""The drop-in beside NVIDIA's library: the same statuses and attributes, and products within rounding of each other.

nvidia_answers.json holds what cuSPARSELt 0.8.0 answered on an H200 to every question, and to each product that it
refused. It stands in for that library on machines without a GPU.
"""

import json
import os
from pathlib import Path

import pytest
from cusparselt_calls import QUESTIONS
from cusparselt_client import CallError, Host
from cusparselt_differences import WORKS, agrees, may_be_wrong_with_nvidia
from cusparselt_oracle import faults_of, kept_magnitude
from cusparselt_products import PRODUCTS, run_product
from cusparselt_workers import CRASHED, HUNG, outcomes_of

from spmul._core.machine import gpu_info
from spmul.compat._dropin import PATH, pytorchs_library

RECORDED = json.loads(Path(__file__).with_name("nvidia_answers.json").read_text())


def answer_of(client, run, case):
    try:
        return run(client, case)
    except CallError as error:
        return error.function, error.status


def families(names):
    return sorted({name.partition("-")[0] for name in names})


@pytest.mark.parametrize("family", families(QUESTIONS))
def test_statuses_and_attributes_are_as_recorded(on_host, family):
    wrong = {}
    for name, (run, case) in QUESTIONS.items():
        if name.startswith(family) and not agrees(name, ours := answer_of(on_host, run, case), RECORDED[name]):
            wrong[name] = {"ours": ours, "NVIDIA's": RECORDED[name]}
        on_host.memory = Host()
    assert wrong == {}


@pytest.mark.parametrize("family", families(PRODUCTS))
def test_products_are_right_or_refused_as_recorded(client, family):
    wrong = {}
    for name, case in PRODUCTS.items():
        if name.startswith(family):
            ours = answer_of(client, run_product, case)
            if not agrees(name, ours, RECORDED.get(name, WORKS)):
                wrong[name] = ours if isinstance(ours, tuple) else WORKS
            elif isinstance(ours, dict) and (faults := faults_of(case, ours)):
                wrong[name] = faults
    assert wrong == {}


@pytest.mark.gpu
def test_both_libraries_in_their_own_processes():
    if pytorchs_library() is None:
        pytest.skip("needs NVIDIA's cuSPARSELt: pip install nvidia-cusparselt-cu13")
    jobs = QUESTIONS | {name: (run_product, case) for name, case in PRODUCTS.items()}
    is_hopper = gpu_info().compute_capability == 90  # What NVIDIA's library refuses depends on the card.
    limits = {"processes": min(4, os.cpu_count()), "seconds": 20}
    ours, theirs = outcomes_of(PATH, jobs, **limits), outcomes_of(pytorchs_library(), jobs, **limits)

    wrong, compared = {}, 0
    for name in jobs:
        mine, other = ours[name], theirs[name]
        has_answered = is_hopper and other not in (CRASHED, HUNG)
        if not agrees(name, mine, other if has_answered else RECORDED.get(name, WORKS)):
            wrong[name] = "the statuses differ"
        elif name in PRODUCTS and isinstance(mine, dict) and isinstance(other, dict):
            results = [mine] if may_be_wrong_with_nvidia(name) else [mine, other]
            compared += len(results) - 1
            if faults := [faults for result in results if (faults := faults_of(PRODUCTS[name], result))]:
                wrong[name] = faults
            elif kept_magnitude(mine["pruned"]) != pytest.approx(kept_magnitude(other["pruned"]), rel=1e-9):
                wrong[name] = "pruning kept other magnitudes"
    print(f"{len(jobs)} cases, {compared} of them with products from both libraries")
    assert wrong == {}
    assert compared > 100
