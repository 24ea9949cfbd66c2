import copy
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple
from tensordict import TensorDict
from torch.nn.utils import prune

import torchnorm
from tests.support.envs import Camera, wrapped_camera
from tests.support.processes import python
from tests.support.runs import as_tensors, lively_agent, observations, short_run
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm.agents import PPOAgent, SACAgent

SAVERS = {
    "whole": torch.save,
    "state_dict": lambda agent, path: torch.save(agent.state_dict(), path),
    "torchnorm": torchnorm.save,
}


@pytest.mark.parametrize(
    "observation_space",
    [
        Box(-1, 1, (2, 3), np.float64),
        Box(0, 255, (40, 44, 3), np.uint8),
        Discrete(4, start=-1),
        Tuple([MultiBinary(2), Box(0, 1, ())]),
        Camera().observation_space,
    ],
)
@pytest.mark.parametrize(
    "kind,action_space",
    [
        (PPOAgent, Box(np.array([[0.1, -np.inf]]), np.array([[0.3, 7]]), dtype=np.float64)),
        (PPOAgent, Discrete(3, start=5)),
        (PPOAgent, MultiDiscrete([[2, 3], [4, 5]])),
        (SACAgent, Box(np.float32([10, -3]), np.float32([20, 1]))),
    ],
)
def test_actions_lie_in_the_space_for_one_observation_or_a_batch(
    observation_space, kind, action_space
):
    agent = kind(observation_space, action_space, hidden_sizes=(8,))
    batch = gym.vector.utils.batch_space(observation_space, 20).sample()
    for deterministic in (True, False):
        assert action_space.contains(agent.act(observation_space.sample(), deterministic))
        actions = agent.act(batch, deterministic)
        assert len(actions) == 20
        assert all(map(action_space.contains, actions))
    assert len(np.unique(actions, axis=0)) > 1


def test_dicts_and_tensordicts_give_the_same_actions_and_change_nothing():
    agent, obs = lively_agent(), observations(Camera(), 5)
    before = snapshot(agent)
    assert_same(agent(TensorDict(as_tensors(obs), [5])).detach().numpy(), agent.act(obs))
    assert_same(snapshot(agent), before)


def test_log_probabilities_and_entropies_are_torchs():
    gaussian = PPOAgent(3, Box(-1, 1, (2,))).actions
    gaussian.log_std.data = torch.tensor([-1.0, 0.5])
    mean, action = torch.randn(2, 7, 2)
    normal = torch.distributions.Normal(mean, gaussian.log_std.exp())
    assert_close(gaussian.log_prob(mean, action), normal.log_prob(action).sum(-1))
    assert_close(gaussian.entropy(mean), normal.entropy().sum(-1))
    head, logits = PPOAgent(3, MultiDiscrete([2, 3])).actions, torch.randn(5).expand(20_000, 5)
    parts = [torch.distributions.Categorical(logits=part) for part in logits.split([2, 3], -1)]
    drawn = head.sample(logits, head.fill_noise(torch.empty(logits.shape)))
    assert_close(
        head.log_prob(logits, drawn), sum(p.log_prob(drawn[:, i]) for i, p in enumerate(parts))
    )
    assert_close(head.entropy(logits), sum(part.entropy() for part in parts))
    assert_close(drawn[:, 1].bincount() / 20_000, parts[1].probs[0], 0.015)


def test_camera_agents_act_identically_after_each_way_of_saving_in_a_fresh_process(tmp_path):
    expected = {}
    for kind in ("ppo", "sac"):
        agent = short_run(kind, env_fn=wrapped_camera).learn(150).agent
        for way, save in SAVERS.items():
            save(agent, tmp_path / f"{kind}-{way}")
            expected[f"{kind}-{way}"] = agent.act(observations(Camera(), 4)).tolist()
    code = """
import json, pathlib, sys, torch, torchnorm
from tests.support.envs import Camera
from tests.support.runs import observations
obs, actions = observations(Camera(backwards=True), 4), {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    content = torch.load(path)
    agent = content if "whole" in path.name else torchnorm.load(path)
    actions[path.name] = agent.act(obs).tolist()
print(json.dumps(actions))
"""
    assert json.loads(python("-c", code, tmp_path).stdout) == expected


@pytest.mark.parametrize("way", SAVERS)
def test_load_works_in_place_and_draws_no_random_numbers(way, tmp_path):
    saved, agent = lively_agent(), lively_agent()
    SAVERS[way](saved, tmp_path / "file")
    addresses, rng = [t.data_ptr() for t in agent.parameters()], torch.get_rng_state()
    assert agent.load(tmp_path / "file") is agent
    assert_same(snapshot(agent), snapshot(saved))
    assert [t.data_ptr() for t in agent.parameters()] == addresses
    assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(saved))
    assert_same(torch.get_rng_state(), rng)


@pytest.mark.parametrize("way", SAVERS)
def test_file_written_on_a_gpu_opens_without_one(way, tmp_path, monkeypatch):
    saved = lively_agent()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        SAVERS[way](saved, tmp_path / "file")
    assert b"cuda:0" in (tmp_path / "file").read_bytes()
    assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(saved))
    assert_same(snapshot(lively_agent().load(tmp_path / "file")), snapshot(saved))


@pytest.mark.parametrize("way", SAVERS)
@pytest.mark.parametrize(
    "other,cause",
    [
        (lambda: lively_agent(activation="relu"), "activation='relu'"),
        (lambda: lively_agent("sac"), "for sac"),
        (lambda: lively_agent(env=gym.make("Pendulum-v1")), "observation space"),
        (lambda: lively_agent(env=gym.wrappers.RescaleAction(Camera(), -1, 1)), "action space"),
    ],
)
def test_another_agents_file_is_refused_and_changes_nothing(way, other, cause, tmp_path):
    agent = lively_agent()
    before = snapshot(agent)
    SAVERS[way](other(), tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match=cause):
        agent.load(tmp_path / "file")
    assert_same(snapshot(agent), before)


def test_a_state_that_fails_late_changes_nothing(tmp_path):
    agent, state = lively_agent(), dict(lively_agent().state_dict())
    before = snapshot(agent)
    state.popitem()
    torch.save(state, tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match="Missing key"):
        agent.load(tmp_path / "file")
    assert_same(snapshot(agent), before)


class Doubled(PPOAgent):
    def forward(self, obs):
        return 2 * super().forward(obs)


def swapped_layer():
    agent = PPOAgent(3, Box(-1, 1, (1,)))
    agent.actor.layers[1] = torch.nn.ReLU()
    return agent


@pytest.mark.parametrize("way", SAVERS)
@pytest.mark.parametrize("build", [swapped_layer, lambda: Doubled(3, Box(-1, 1, (1,)))])
def test_a_custom_agent_never_comes_back_as_the_stock_one(way, build, tmp_path):
    agent, obs = build(), torch.randn(4, 3)
    SAVERS[way](agent, tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match=r"modified agent|Python objects"):
        torchnorm.load(tmp_path / "file")
    if way == "whole":
        loaded = torch.load(tmp_path / "file", weights_only=False)
    else:
        loaded = build().load(tmp_path / "file")
    assert_same(loaded(obs), agent(obs))
    assert_same(copy.deepcopy(agent)(obs), agent(obs))


@pytest.mark.parametrize("way", SAVERS)
def test_a_file_keeps_mode_and_fixed_weights(way, tmp_path):
    agent = lively_agent().eval()
    agent.critic.requires_grad_(False)
    SAVERS[way](agent, tmp_path / "file")
    loaded = torchnorm.load(tmp_path / "file")
    assert not loaded.training
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in agent.parameters()
    ]


@pytest.mark.parametrize("way", SAVERS)
def test_a_swapped_normalizer_makes_a_custom_agent(way, tmp_path):
    space = Box(0, 255, (8, 8, 8), np.uint8)
    agent = PPOAgent(space, Discrete(2))
    agent.obs_norm = torchnorm.ObsNorm(space, channel_dim=2)
    SAVERS[way](agent, tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match=r"modified agent|Python objects"):
        torchnorm.load(tmp_path / "file")


@pytest.mark.parametrize("way", SAVERS)
def test_a_hook_or_a_label_does_not_lock_a_file_and_is_not_lost_silently(way, tmp_path):
    agent = lively_agent()
    agent.run_name = "seventh try"
    agent.actor.register_forward_hook(lambda *_: None)
    SAVERS[way](agent, tmp_path / "file")
    with pytest.warns(RuntimeWarning, match="attribute run_name.*hook on actor"):
        assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(agent))


def test_a_refused_state_dict_changes_nothing():
    agent, state = lively_agent(), lively_agent(env=Camera(True)).state_dict()
    before = snapshot(agent)
    state["obs_norm.key_velocity.running_mean"] += 1
    state["reward_norm.running_var"].fill_(-1)
    with pytest.raises(RuntimeError, match="negative"):
        agent.load_state_dict(state)
    assert_same(snapshot(agent), before)


def test_load_state_dict_brings_the_environment_record():
    trained = short_run("ppo", "CartPole-v1").agent
    agent = PPOAgent(4, Discrete(2), **trained._options)
    agent.load_state_dict(trained.state_dict())
    with pytest.warns(UserWarning, match="trained on CartPole-v1"):
        torchnorm.evaluate(agent, gym.make("CartPole-v1", max_episode_steps=9), 1)


@pytest.mark.parametrize("way", SAVERS)
def test_a_compiled_agent_saves_and_loads_as_a_plain_one(way, tmp_path):
    saved = lively_agent()
    SAVERS[way](torch.compile(saved), tmp_path / "file")
    assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(saved))
    for state in (saved.state_dict(), torch.compile(saved).state_dict()):
        agent = lively_agent()
        torch.compile(agent).load_state_dict(state)
        assert_same(snapshot(agent), snapshot(saved))
    with pytest.raises(ValueError, match="activation"):
        torch.compile(lively_agent(activation="relu")).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda module, x, y: 2 * y),
        lambda layer: layer.register_forward_pre_hook(lambda module, x: 2 * x[0]),
        lambda layer: setattr(layer, "forward", lambda x: x[..., :1].expand(4, 64)),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        torch.nn.utils.parametrizations.spectral_norm,
    ],
)
def test_acting_honours_whatever_is_done_to_a_layer(change):
    agent, obs = PPOAgent(3, Box(-1, 1, (1,))).eval(), torch.randn(4, 3)
    before = agent.act(obs)
    change(agent.actor.layers[0])
    actions = agent.eval().act(obs)
    assert_close(actions, agent.actor.layers(agent.obs_norm(obs)), 1e-7)
    assert not np.allclose(actions, before)
