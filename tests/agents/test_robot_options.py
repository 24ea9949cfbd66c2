"""Keys, own networks, action bounds and log-probabilities."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import distributions, nn

import torchnorm
from tests.support import simulators as sims
from tests.support.runs import TRAINERS, Recorder, short_run
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm.agents import PPOAgent, SACAgent, TD3Agent

SIMULATOR = sims.IsaacCountersWithFinalObs
KEYS = {"actor_keys": ["policy"], "critic_keys": ["critic"]}


@pytest.mark.parametrize("kind", TRAINERS)
def test_each_network_sees_its_own_keys_and_acting_needs_only_the_actors(kind, tmp_path):
    bounds = {} if kind == "ppo" else {"action_bounds": (-3, 5)}
    agent = short_run(kind, env_fn=SIMULATOR, **KEYS, **bounds).learn(200).agent
    inputs = [next(network.parameters()).shape[1] for network in (agent.actor, agent.critic)]
    assert inputs == [3, 1 if kind == "ppo" else 2]
    torch.save(agent, tmp_path / "agent.pt")
    obs = {"policy": torch.randn(5, 3)}
    expected = agent.act({**obs, "critic": torch.full((5, 1), np.nan)})
    assert_same(torch.load(tmp_path / "agent.pt").act(obs), expected)
    assert np.isfinite(expected).all()


def test_a_file_of_an_actor_with_other_keys_is_refused():
    space = {"a": 2, "b": 2}
    with pytest.raises(ValueError, match="actor_keys"):
        PPOAgent(space, 1, actor_keys="b").load_state_dict(
            PPOAgent(space, 1, actor_keys="a").state_dict()
        )


def test_an_actor_that_would_see_privileged_entries_gets_a_warning():
    with pytest.warns(UserWarning, match=r"also sees 'critic'.*actor_keys=\['policy'\]"):
        short_run("ppo", env_fn=SIMULATOR)


def test_unbounded_actions_need_bounds_off_policy_and_then_stay_within_them():
    with pytest.raises(ValueError, match=r"action_bounds=\(low, high\)"):
        short_run("sac", env_fn=SIMULATOR, **KEYS)
    seen = Recorder()
    short_run("td3", env_fn=SIMULATOR, action_bounds=(-3, 5), callbacks=[seen], **KEYS).learn(60)
    actions = torch.cat([step.action for step in seen.steps])
    assert -3 <= actions.min() < -2 and 4 < actions.max() <= 5


def test_placeholder_bounds_get_a_warning_that_clipping_ends(recwarn):
    wide = type("Wide", (SIMULATOR,), {"single_action_space": Box(-100, 100, (1,))})
    seen = Recorder()
    short_run("ppo", env_fn=wide, action_mapping="clip", callbacks=[seen], **KEYS).learn(100)
    assert not recwarn and max(step.action.abs().max() for step in seen.steps) < 5
    with pytest.warns(UserWarning, match='±100.*action_mapping="clip"'):
        short_run("ppo", env_fn=wide, **KEYS)


@pytest.mark.parametrize("mapping", ["scale", "clip", "tanh"])
def test_log_probabilities_are_densities_of_the_environments_actions(mapping):
    agent = PPOAgent(3, Box(np.float32([0, -3]), np.float32([1, 5])), action_mapping=mapping)
    obs, action = torch.randn(7, 3), torch.rand(7, 2) * 0.9 + 0.05
    normal = distributions.Normal(agent.actor(agent.obs_norm(obs)), 1.0)
    stretch = distributions.AffineTransform(torch.tensor([0.5, 1]), torch.tensor([0.5, 4]))
    steps = {"clip": [], "scale": [stretch], "tanh": [distributions.TanhTransform(), stretch]}
    expected = distributions.TransformedDistribution(normal, steps[mapping]).log_prob(action)
    assert_close(agent.log_prob(obs, action.numpy()), expected.sum(-1))
    assert_close(agent.entropy(obs), normal.entropy().sum(-1) + np.log(2) * (mapping != "clip"))


def test_the_probabilities_of_all_discrete_actions_add_up_to_1():
    agent = PPOAgent(3, MultiDiscrete([2, 3], start=[5, -1]))
    nn.init.normal_(agent.actor.layers[-1].weight)
    actions, obs = [[a, b] for a in (5, 6) for b in (-1, 0, 1)], torch.ones(6, 3)
    log_probs = agent.log_prob(obs, actions)
    assert_close(log_probs.exp().sum(), 1.0)
    assert_close(agent.entropy(obs[0]), -(log_probs.exp() * log_probs).sum())
    assert actions[log_probs.argmax()] == agent.act(obs[0]).tolist()


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))

    def forward(self, obs, action):
        return self.layers(torch.cat([obs, action], -1))


def own_agent():
    actor = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 2))
    return SACAgent(3, Box(-2, 2, (1,)), hidden_sizes=(16, 16), actor=actor, critic=Critics())


def test_own_networks_collect_in_eval_mode_learn_in_train_mode_and_reach_the_target(tmp_path):
    agent, modes = own_agent(), set()
    agent.actor.register_forward_hook(lambda layer, x, y: modes.add((len(y), layer.training)))
    trainer = short_run("sac", "Pendulum-v1", agent=agent).learn(100)
    assert modes == {(1, False), (16, True)} and agent.training
    target = trainer._algorithm.targets["critic"]
    assert_same(dict(target.named_buffers()), dict(agent.critic.named_buffers()))
    assert target.layers[0].num_batches_tracked > 0
    obs, before = np.ones(3), snapshot(agent)
    torchnorm.save(agent, tmp_path / "agent.pt")
    with pytest.warns(RuntimeWarning, match="hook"):
        assert_same(own_agent().load(tmp_path / "agent.pt").act(obs), agent.act(obs))
    assert_same(snapshot(agent), before)
    with pytest.raises(torchnorm.CheckpointError, match="Build that agent"):
        torchnorm.load(tmp_path / "agent.pt")


@pytest.mark.parametrize(
    "networks,cause",
    [
        ({"actor": nn.Linear(3, 5)}, r"actor= must give shape \(2, 1\), but gave \(2, 5\)"),
        ({"encoder": nn.Flatten(0)}, r"encoder= must give shape \(2, features\)"),
        ({"critic": print}, "critic= must be an nn.Module"),
    ],
)
def test_a_network_that_breaks_its_contract_is_refused(networks, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        TD3Agent(3, Box(-1, 1, (1,)), **networks)


def test_a_layers_own_call_and_global_backward_hooks_are_honoured():
    class Silenced(nn.Linear):
        def __call__(self, x):
            return 0 * super().__call__(x)

    agent, seen = PPOAgent(3, Box(-1, 1, (1,))), []
    with nn.modules.module.register_module_full_backward_hook(lambda m, *_: seen.append(type(m))):
        agent(torch.ones(3, requires_grad=True)).backward()
    assert seen.count(nn.Linear) == 3
    agent.actor.layers[-1] = Silenced(64, 1)
    assert agent.act(torch.ones(3)) == 0


def test_several_choices_have_a_log_probability_for_any_batch_shape():
    agent, obs = PPOAgent(3, gym.spaces.MultiDiscrete([2, 3])), torch.randn(4, 5, 3)
    agent.obs_norm.update(obs)
    rows = agent.log_prob(obs.flatten(0, 1), (actions := agent(obs)).flatten(0, 1))
    torch.testing.assert_close(agent.log_prob(obs, actions), rows.view(4, 5))
    torch.testing.assert_close(agent.log_prob(obs[0, 0], actions[0, 0]), rows[0])


@pytest.mark.parametrize("dtype,top", [("uint8", 1), ("float32", 255)])
def test_only_raw_bytes_are_scaled_before_the_convolutions(dtype, top):
    space, seen = gym.spaces.Box(0, 255, (1, 8, 8), dtype), []
    agent = PPOAgent(space, gym.spaces.Discrete(2), normalize_obs=False)
    agent.actor.encoder.images[0].layers.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    agent(space.high)
    assert seen[0].max().item() == pytest.approx(top)


@pytest.mark.parametrize("bounds", [(0, float("inf")), (1, 0), "01", (0, 1, 2)])
def test_action_bounds_must_be_finite_and_rising(bounds):
    with pytest.raises(ValueError, match="finite and rising"):
        SACAgent(3, gym.spaces.Box(-1, 1, (1,)), action_bounds=bounds)
