"""A plan is made once and then trusted, so nothing that differs between calls may slip past it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch
from torchnorm.normalizers import stats

VIEWS = [
    lambda x: x[:, :4].contiguous(),
    lambda x: x[:, :4],
    lambda x: x[:, 4:],
    lambda x: x[:, ::2],
    lambda x: x[:, :4].double(),
    lambda x: x.double()[:, :4],
    lambda x: x[:, :4].half(),
    lambda x: x[:, :4].numpy(),
    lambda x: x.numpy()[::-1, :4],
    lambda x: x.numpy()[:, :4].astype(">f4"),
    lambda x: x[:, :4].contiguous().requires_grad_(),
    lambda x: torch._neg_view(x[:, :4].contiguous()),
    lambda x: torch.nn.Parameter(x[:, :4].contiguous()),
]


def test_each_layout_is_planned_once_and_read_as_itself(device, monkeypatch):
    norm, seen, planned, plan = ObsNorm(4).to(device), [], [], stats.plan_observation
    monkeypatch.setattr(stats, "plan_observation", lambda *args: planned.append(1) or plan(*args))
    for _ in range(3):
        planned.clear()
        for view in VIEWS:
            x = view(torch.randn(6, 8))
            seen.append(np.array(x.tolist()))
            assert_close(norm.observe(x), normalized(seen[-1], np.concatenate(seen)), 2e-3)
    assert_statistics(norm, np.concatenate(seen))
    assert planned == []


def test_a_plan_for_one_mask_does_not_admit_another(device):
    norm, x = ObsNorm((4, 4, 3), channel_dim=-1).to(device), torch.rand(2, 4, 4, 3)
    norm.update(x, torch.ones(2, dtype=torch.bool))
    with pytest.raises(ValueError, match="one value per row"):
        norm.update(x, torch.ones(32, dtype=torch.bool))


def test_ever_new_batch_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_PLANS", 8)
    norm, x = ObsNorm(2), torch.randn(465, 2)
    for batch in x.split(list(range(1, 31))):
        norm.update(batch)
    assert_statistics(norm, x)
    assert len(norm._binder.bind(norm._buffers, norm._alerts).plans) <= 8


@pytest.mark.parametrize("rows", [4, 1 << 19])
def test_a_tensor_whose_memory_was_freed_is_refused(rows):
    torch.set_num_threads(2)
    norm, x = ObsNorm(2), torch.randn(rows, 2)
    norm.observe(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        norm.observe(x)


def test_results_never_share_memory(device):
    for rows in (2, 300_000):
        norm, x = ObsNorm(2).to(device), torch.randn(rows, 2)
        results = [norm(x) for _ in range(3)]
        assert len({y.data_ptr() for y in results}) == 3


def test_a_compiled_function_with_a_graph_break_learns_once_a_call():
    norm, batches = ObsNorm(3), torch.randn(4, 5, 3)
    norm.observe(batches[0])

    @torch.compile(backend="eager")
    def step(x):
        norm.observe(x)
        torch._dynamo.graph_break()
        return norm(x)

    for x in batches[1:]:
        y = step(x)
    assert_close(y, normalized(x, batches.flatten(0, 1)))
    assert_statistics(norm, batches.flatten(0, 1))


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += not func.is_view
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("verb,most", [("forward", 15), ("observe", 52), ("reward", 73)])
def test_the_plain_path_takes_few_ops(verb, most):
    """On a GPU without Triton, each is a launch."""
    norm, rewards, x = ObsNorm(17), RewardNorm(num_envs=16), torch.randn(16, 17)
    reward, done = x[:, 0].clone(), x[:, 0] > 1
    with Counter() as counter:
        rewards.observe(reward, done, done) if verb == "reward" else getattr(norm, verb)(x)
    assert counter.ops <= most


def test_threads_scale_rewards_and_leave_slopes_as_one_thread_does():
    results, x = [], torch.randn(1 << 20, requires_grad=True)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        y = (norm := RewardNorm(clip=1))(x)
        results.append([y.detach(), torch.autograd.grad(y.sum(), x), snapshot(norm)])
    assert_same(*results)
    assert_same(results[0][1][0], (x.abs() <= 1).float())
