import numpy as np
import pytest
import torch

from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm import RewardNorm


def stepped(envs, **arguments):
    norm = RewardNorm(**arguments)
    for _ in range(2):
        norm.observe(np.arange(1.0, envs + 1), np.zeros(envs, bool))
    return norm


@pytest.mark.parametrize("num_envs", [1, None])
def test_checkpoint_from_4096_environments_loads_into_one(num_envs):
    saved, norm = stepped(4096, gamma=0.5), RewardNorm(num_envs=num_envs)
    state = saved.state_dict()
    norm.load_state_dict(state)
    assert state["returns"].shape == (4096,)
    assert_same(norm.running_var, saved.running_var)
    norm.update(3.0, False)
    assert (norm.returns.tolist(), norm.gamma, norm.running_count) == ([3.0], 0.5, 8193)


@pytest.mark.parametrize("num_envs", [3, None])
def test_returns_continue_after_a_load(num_envs):
    saved, norm = stepped(3), RewardNorm(num_envs=num_envs)
    norm.load_state_dict(saved.state_dict())
    assert_same(norm.observe(torch.ones(3), False), saved.observe(torch.ones(3), False))
    assert_same(snapshot(norm), snapshot(saved))


@pytest.mark.parametrize(
    "reward,terminated,cause",
    [
        (np.ones(2), np.zeros(2, bool), "3 environment"),
        (np.ones((5, 3)), np.zeros((5, 3), bool), "one step at a time"),
        (np.ones(3), np.zeros(2, bool), "terminated needs one value"),
        (np.ones(3), None, "real numbers"),
    ],
)
@pytest.mark.parametrize("num_envs", [3, None])
def test_bad_step_is_refused_and_changes_nothing(num_envs, reward, terminated, cause):
    norm = stepped(3, num_envs=num_envs)
    before = snapshot(norm)
    with pytest.raises((ValueError, TypeError), match=cause):
        norm.observe(reward, terminated)
    assert_same(snapshot(norm), before)


@pytest.mark.parametrize("stop", [RewardNorm.eval, RewardNorm.freeze])
def test_evaluation_takes_any_number_of_environments(stop):
    norm = stop(stepped(3, num_envs=3))
    before = snapshot(norm)
    assert_same(norm.observe(2.0, True), norm(2.0))
    assert_same(snapshot(norm), before)


def test_column_rewards_and_float_flags():
    norm = RewardNorm()
    assert norm.observe(torch.ones(3, 1), torch.tensor([0.0, 1.0, 0.0])).shape == (3, 1)
    assert_close(norm.returns, [1, 0, 1])


def test_reset_returns():
    norm = stepped(3, gamma=1)
    norm.reset_returns([True, False, False])
    assert_close(norm.returns, [0, 4, 6])
    norm.reset_returns()
    norm.update([1, 2], False)
    assert_close(norm.returns, [1, 2])


@pytest.mark.parametrize("arguments", [{"gamma": 1.1}, {"gamma": -0.1}, {"num_envs": 0}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        RewardNorm(**arguments)


@pytest.mark.parametrize("flag", [1, 1.0, np.float32(1), np.array(1), torch.tensor(1)])
def test_a_flag_may_be_a_number(device, flag):
    norm = RewardNorm().to(device)
    norm.update(3.0, flag, mask=flag)
    assert (norm.running_count.item(), norm.returns.item()) == (1, 0)
