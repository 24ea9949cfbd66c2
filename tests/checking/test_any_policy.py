import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support import cleanrl_agent as cleanrl
from tests.support.envs import Camera
from tests.support.runs import lively_agent
from tests.support.truth import assert_same
from tests.support.verify_cases import Ball, Net, module_file


def return_by_hand(env, act, seed):
    (obs, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(act(obs))
        total, done = total + float(reward), terminated or truncated
    return total


@torch.no_grad()
def test_the_cleanrl_agent_is_saved_verified_evaluated_and_exported(tmp_path):
    agent, path = cleanrl.used_agent(), tmp_path / "a.pt"
    before = copy.deepcopy(agent.state_dict()), torch.get_rng_state()
    torchnorm.save(agent, path, env=cleanrl.make_env, policy=agent.actor_mean)
    assert_same((agent.state_dict(), torch.get_rng_state()), before)
    assert agent.training

    loaded, part = cleanrl.policy()
    report = torchnorm.verify(path, cleanrl.make_env, into=loaded, policy=part)
    assert (report.ok, len(report.passed), report.unchecked) == (True, 2, ())
    torchnorm.load(path, into=loaded)
    assert_same(loaded.state_dict(), agent.state_dict())

    expected = return_by_hand(cleanrl.make_env(), lambda obs: agent.actor_mean(obs).numpy(), 4)
    for policy in (part, loaded.distribution, lambda obs: part(obs).numpy()):
        result = torchnorm.evaluate(policy, cleanrl.make_env, 1, 4)
        assert result.returns == pytest.approx([expected], rel=1e-4)
    batched = torchnorm.evaluate(loaded, cleanrl.make_envs, 2, 4, policy=part)
    assert batched.returns[0] == pytest.approx(expected, rel=1e-4)

    torchnorm.export(part, tmp_path / "a.jit", 3)
    obs = torch.randn(5, 3)
    torch.testing.assert_close(torch.jit.load(tmp_path / "a.jit")(obs), agent.actor_mean(obs))
    deployed = torchnorm.evaluate(torch.jit.load(tmp_path / "a.jit"), cleanrl.make_env, 1, 4)
    assert deployed.returns == pytest.approx([expected], rel=1e-3)


def test_a_function_gets_observations_as_the_environment_gives_them():
    def lean(obs):
        assert isinstance(obs, np.ndarray)
        return (obs[..., 2] + obs[..., 3] > 0).astype(int)

    env = gym.make("CartPole-v1", max_episode_steps=300)
    assert torchnorm.evaluate(lean, env, 2).returns == [
        return_by_hand(env, lean, s) for s in (0, 1)
    ]
    batch = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1", max_episode_steps=30)] * 2)
    assert torchnorm.evaluate(lean, batch, 2).returns == [30, 30]


@torch.no_grad()
def test_a_modules_logits_choose_the_action():
    net = Net(Ball())
    for seed in range(5):
        net.norm.update(Ball().reset(seed=seed)[0])
    actions = []
    env = gym.Wrapper(Ball())
    env.step = lambda action: actions.append(action) or env.env.step(action)
    seen = []
    net.register_forward_hook(lambda module, inputs, output: seen.append(int(output.argmax())))
    torchnorm.evaluate(net, env, 1)
    assert actions == seen != []


@pytest.mark.parametrize("kind", ["agent", "module"])
def test_sampling_follows_from_the_seed_and_leaves_torchs_generator_alone(kind):
    agent, env = (
        (lively_agent(), Camera)
        if kind == "agent"
        else (cleanrl.used_agent().distribution, cleanrl.make_env)
    )
    state = torch.get_rng_state()
    first = torchnorm.evaluate(agent, env, 1, deterministic=False)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torchnorm.evaluate(agent, env, 1, deterministic=False) == first
    assert torchnorm.evaluate(agent, env, 1) != first


@pytest.mark.parametrize(
    "make,options,cause",
    [
        (cleanrl.used_agent, {}, "has no forward"),
        (lambda: nn.Linear(3, 2), {}, r"gave shape \(1, 2\)"),
        (lambda: nn.Linear(3, 1), {"deterministic": False}, "To sample"),
        (lambda: nn.Linear(3, 1), {"policy": "actor"}, "policy= takes"),
        (lambda: 7, {}, "got int"),
    ],
)
def test_a_policy_that_cannot_act_is_refused_by_name(make, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        torchnorm.evaluate(make(), "Pendulum-v1", 1, **options)


def test_a_normalizing_wrapper_is_refused_where_it_would_be_doubled_or_lost(tmp_path):
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=3))
    env.reset()
    assert torchnorm.evaluate(nn.Linear(3, 1), env, 1).lengths == [3]
    with pytest.raises(ValueError, match="already normalizes"):
        torchnorm.evaluate(cleanrl.used_agent().actor_mean, env)
    with pytest.raises(ValueError, match="would not be in the file"):
        torchnorm.save(nn.Linear(3, 1), tmp_path / "a.pt", env=env)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("save", [torchnorm.save, lambda m, path: torch.save(m.state_dict(), path)])
def test_load_fills_a_module_and_a_failure_changes_nothing(save, tmp_path):
    agent, path = cleanrl.used_agent(), tmp_path / "a.pt"
    save(agent, path)
    blank, _ = cleanrl.policy()
    assert torchnorm.load(path, into=blank) is blank
    assert_same(blank.state_dict(), agent.state_dict())
    with pytest.raises(torchnorm.CheckpointError, match="into="):
        torchnorm.load(path)

    other, _ = cleanrl.policy()
    other.actor_mean[-1] = nn.Linear(8, 2)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(torchnorm.CheckpointError, match=r"actor_mean\.3\.weight"):
        torchnorm.load(path, into=other)
    assert_same(other.state_dict(), before)
    other.reward_norm.observe(torch.randn(5), False, False)  # its size is still open


def test_compiled_modules_and_agents_are_filled_too(tmp_path):
    net = module_file(Ball, tmp_path / "a.pt", 0)
    other = Net(Ball())
    other.layers = torch.compile(other.layers, backend="eager")
    torchnorm.load(tmp_path / "a.pt", into=torch.compile(other, backend="eager"))
    assert_same(list(other.state_dict().values()), list(net.state_dict().values()))
    torchnorm.save(agent := lively_agent(), tmp_path / "a.pt")
    assert_same(
        torchnorm.load(tmp_path / "a.pt", into=lively_agent()).state_dict(), agent.state_dict()
    )
