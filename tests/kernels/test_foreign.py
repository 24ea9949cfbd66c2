"""The kernels on other libraries' buffers, on every back end. `tests/adapters` has the rest."""

import os

import pytest
import torch

from tests.support.drop_ins import check_rsl_rl, check_skrl, treat_the_cpu_as_a_gpu
from tests.support.truth import assert_close, assert_same, snapshot, two_pass
from torchnorm.adapters.rsl_rl import EmpiricalNormalization
from torchnorm.kernels import foreign


@pytest.fixture(autouse=True)
def interpreted_kernels(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1":
        treat_the_cpu_as_a_gpu(monkeypatch)


@pytest.mark.parametrize("rows,shape", [(2, (3,)), (5, (20, 15)), (600, (17,)), (9, ())])
def test_rsl_rls_numbers(rows, shape, device):
    check_rsl_rl(rows, shape, device=device)


@pytest.mark.parametrize("shape", [(2, 3), (4, 150, 17), (9, 1)])
def test_skrls_numbers(shape, device):
    check_skrl(*shape, device=device)


@pytest.mark.parametrize("until", [0, 10, 10.5, float("inf")])
def test_the_merge_itself_stops_at_until(until, device):
    """On a GPU nothing else does."""
    norm, x = EmpiricalNormalization(3).to(device), torch.randn(30, 3, device=device)
    state = foreign.Foreign(norm.count, norm._mean, norm._var, norm._std)
    for batch in x.split(10):
        norm._passes.learn(batch, state, state, foreign.MergeRule(until=until))
    learned = {0: 0, 10: 10, 10.5: 20}.get(until, 30)
    assert norm.count == learned
    assert_close(norm.mean, two_pass(x[:learned])[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_feature_without_values_keeps_its_statistics(device):
    norm, x = EmpiricalNormalization(2).to(device), torch.randn(8, 2, device=device) + 1e6
    norm.update(x)
    before = snapshot(norm)
    x[:, 0] = torch.nan
    norm.update(x + 1)
    assert_same([norm._mean[0, 0], norm._var[0, 0]], [before["_mean"][0, 0], before["_var"][0, 0]])
    assert norm(x)[:, 0].isnan().all()
    assert norm.mean[1] > before["_mean"][0, 1]


def test_swapped_buffers_that_are_not_contiguous_still_work(device):
    norm, x = EmpiricalNormalization(3).to(device), torch.randn(20_000, 3, device=device)
    norm._mean = torch.zeros(1, 6, device=device)[:, ::2]
    norm.update(x[:50])
    mean, var, _ = two_pass(x[:50])
    assert_close(norm.mean, mean)
    assert_close(norm(x[:9]), (x[:9].cpu().numpy() - mean) / (var**0.5 + 0.01))
