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


@pytest.mark.parametrize("flag_shape", [(4, 3), (4,), (4, 1)])
def test_rewards_of_several_agents_are_so_many_environments(device, flag_shape):
    norm, flat = RewardNorm(num_envs=(4, 3)).to(device), RewardNorm(num_envs=12).to(device)
    for _ in range(3):
        reward, flags = torch.randn(4, 3), torch.rand(3, *flag_shape) < 0.5
        each = flags.reshape(3, 4, -1).expand(3, 4, 3).flatten(1)
        assert_same(norm.observe(reward, *flags), flat.observe(reward.flatten(), *each).view(4, 3))
    norm.reset_returns(flags[2])
    flat.reset_returns(each[2])
    assert_same(snapshot(norm), snapshot(flat))


@pytest.mark.parametrize(
    "reward,terminated,cause",
    [
        (np.ones(12), False, r"shape \(envs, 3\)"),
        (np.ones((3, 4)), False, r"shape \(envs, 3\)"),
        (np.ones((2, 3)), False, "change num_envs="),
        (np.ones((4, 3)), np.zeros(3, bool), "terminated needs one value"),
    ],
)
def test_rewards_that_do_not_fit_the_agents_are_refused(reward, terminated, cause):
    with pytest.raises(ValueError, match=cause):
        RewardNorm(num_envs=(4, 3)).update(reward, terminated)


@pytest.mark.parametrize("convert", [torch.tensor, list, lambda ids: np.array(ids, np.uint32)])
@pytest.mark.parametrize("agents", [(), (2,)])
def test_env_ids_step_only_those_environments(device, convert, agents):
    norm, masked = (RewardNorm(num_envs=(5, *agents) if agents else 5).to(device) for _ in "ab")
    for ids in ([3, 0], [4, 3, 1], [], [3]):
        reward, done = torch.randn(5, *agents).double(), torch.rand(5) < 0.3
        expected = masked.observe(reward, done, mask=[i in ids for i in range(5)])
        assert_close(norm.observe(reward[ids], done[ids], env_ids=convert(ids)), expected[ids])
    for name, value in masked.state_dict().items():
        assert_close(norm.state_dict()[name], value, 1e-12)


@pytest.mark.parametrize(
    "ids,cause",
    [
        ([0, 3], "from 0 to 2"),
        ([-1, 0], "from 0 to 2"),
        ([1, 1], "twice"),
        ([0, 1, 2], "3 reward"),
        ([0.0, 1.0], "integers"),
        ([True, False], "mask="),
    ],
)
def test_bad_env_ids_are_refused_and_change_nothing(ids, cause):
    norm = stepped(3)
    before = snapshot(norm)
    with pytest.raises((ValueError, TypeError), match=cause):
        norm.observe(np.ones(2), False, env_ids=ids)
    assert_same(snapshot(norm), before)
    with pytest.raises(ValueError, match="num_envs="):
        RewardNorm().update(np.ones(2), False, env_ids=[0, 1])


def test_env_ids_that_cannot_be_checked_write_nothing_out_of_bounds():
    """Compiled code takes the path that a GPU's ids take."""
    norm = RewardNorm(num_envs=3)
    update = torch.compile(norm.update, fullgraph=True, backend="aot_eager")
    update(torch.tensor([1.0, 2.0, 4.0]), False, env_ids=torch.tensor([-1, 2, 99]))
    assert (norm.returns.tolist(), norm.running_count, norm.skipped) == ([0, 0, 2], 1, 2)


def test_reset_parameters_forgets_the_number_of_environments():
    (norm := stepped(3)).reset_parameters()
    assert_same(snapshot(norm), snapshot(RewardNorm()))
