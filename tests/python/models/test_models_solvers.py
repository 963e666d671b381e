"""One layer at a time, against the papers' formulas."""

import itertools

import pytest
import torch

import spmul
from spmul.models._pruning import solvers
from spmul.models._pruning.inputs import Inputs


def observed(rows):
    inputs = Inputs(rows.shape[1], rows.device, correlations=True)
    for part in rows.split(100):
        inputs.add(part)
    return inputs


def layer(width=272, tokens=2000):
    """Correlated inputs of uneven size, over more than two panels of columns."""
    torch.manual_seed(0)
    rows = torch.randn(tokens, width) + 0.3 * torch.randn(tokens, 16) @ torch.randn(16, width)
    return torch.randn(12, width), rows * torch.empty(width).log_normal_(0, 0.7)


def error(changed, weight, rows):
    return float((rows @ (changed - weight).T).square().sum())


def test_moments():
    _, rows = layer()
    inputs = observed(rows)
    torch.testing.assert_close(inputs.hessian(), rows.T @ rows / len(rows), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(inputs.mean(), rows.mean(0))
    assert not inputs.is_singular and not inputs.has_dead


def test_magnitude_is_the_librarys_strip_rule_ties_included():
    weight = torch.randint(-2, 3, (64, 64), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(solvers.magnitude(weight), spmul.prune(weight))


def test_wanda_weighs_by_the_inputs_norm():
    rows = torch.tensor([[10.0, 1, 3, 1]])
    assert solvers.wanda(torch.tensor([[1.0, 5, -2, 4]]), observed(rows)).tolist() == [[1, 0, -2, 0]]


def test_sparsegpt_equals_one_surgeon_step_for_each_column():
    weight, rows = layer()
    hessian = (rows.T @ rows).double()
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    inverses = [torch.linalg.inv(hessian[column:, column:])[0] for column in range(len(hessian))]
    expected = weight.double()
    for first in range(0, len(hessian), 4):
        costs = torch.stack([expected[:, column] ** 2 / inverses[column][0] for column in range(first, first + 4)], 1)
        for column, dropped in enumerate(costs.argsort(1).argsort(1).T < 2, first):
            expected[:, column:] -= torch.outer(expected[:, column] * dropped, inverses[column] / inverses[column][0])
    torch.testing.assert_close(solvers.sparsegpt(weight, observed(rows)), expected.float(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("product_type", [torch.float32, torch.bfloat16])
def test_each_solver_beats_the_one_before(product_type, monkeypatch):
    monkeypatch.setattr(solvers, "fast_product_type", lambda _: product_type)
    weight, rows = layer()
    inputs = observed(rows)
    results = [
        solvers.magnitude(weight),
        solvers.wanda(weight, inputs),
        solvers.sparsegpt(weight, inputs),
        solvers.admm(weight, inputs, has_bias=False),
    ]
    assert all(spmul.is_pruned(result) for result in results)
    errors = [error(result, weight, rows) for result in results]
    assert all(later < 0.95 * earlier for earlier, later in itertools.pairwise(errors)), errors


def rounded(weight):
    groups = weight.split(128, dim=1)
    scales = [group.abs().amax(1, keepdim=True).clamp(min=1e-30) / 7 for group in groups]
    return torch.cat([(group / scale).round() * scale for group, scale in zip(groups, scales, strict=True)], dim=1)


def test_four_bits_keep_the_mask_and_beat_plain_rounding():
    weight, rows = layer()
    weight = spmul.prune(weight)
    result = solvers.quantize(weight, observed(rows))
    assert not result[weight == 0].any()
    assert error(result, weight, rows) < 0.9 * error(rounded(weight), weight, rows)


@pytest.mark.parametrize("size", [1e-7, 1e-5, 0.02, 1000])
def test_four_bit_values_survive_storing_and_rounding_again(size):
    weight, rows = layer()
    weight[0], weight[1, :128] = 0, 0
    result = solvers.quantize(spmul.prune(weight) * size, observed(rows))
    assert torch.equal(rounded(result), result)
    assert torch.equal(result.half().float(), result)
    assert torch.equal(result.bfloat16().float(), result)


@pytest.mark.parametrize("trouble", ["few", "repeated", "zero", "constant", "dead"])
def test_poor_inputs_are_noticed_and_give_sane_weights(trouble):
    weight, rows = layer(width=64, tokens=200)
    rows = {
        "few": rows[:3],
        "repeated": rows[:5].repeat(40, 1),
        "zero": rows * 0,
        "constant": rows * 0 + 1000,
        "dead": rows * (torch.arange(64) != 7),
    }[trouble]
    inputs = observed(rows)
    assert inputs.has_dead if trouble == "dead" else inputs.is_singular
    for result in (
        solvers.wanda(weight, inputs),
        solvers.sparsegpt(weight, inputs),
        solvers.admm(weight, inputs, has_bias=False),
        solvers.admm(weight, inputs, has_bias=True),
        solvers.quantize(spmul.prune(weight), inputs),
    ):
        assert spmul.is_pruned(result)
        assert result.abs().max() < 20 * weight.abs().max()
