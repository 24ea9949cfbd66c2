"""A `RecurrentAgent` against torch's own layers in float64, and with the other features."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

import torchnorm
from tests.support.truth import assert_close, assert_same
from torchnorm.agents import RecurrentAgent
from torchnorm.training import PPO


def new_agent(actions=None, features=3, **options):
    options = {"rnn_size": 13, "hidden_sizes": (9,), "action_mapping": "clip"} | options
    agent = RecurrentAgent(features, actions or Box(-2, 2, (1,)), **options)
    agent.obs_norm.update(torch.randn(99, features) * 2 + 1)
    return agent


def by_torchs_layers(agent, steps):
    actor, chosen = copy.deepcopy(agent.actor).double(), agent._options
    kind = nn.LSTM if chosen["rnn_type"] == "lstm" else nn.GRU
    rnn = kind(actor.cells[0].from_input.in_features, chosen["rnn_size"], len(actor.cells)).double()
    for (i, cell), part in itertools.product(enumerate(actor.cells), ("weight", "bias")):
        getattr(rnn, f"{part}_ih_l{i}").data = getattr(cell.from_input, part).data
        getattr(rnn, f"{part}_hh_l{i}").data = getattr(cell.from_state, part).data
    x = rnn(actor.before(agent.obs_norm(steps.double()).reshape(len(steps), -1, steps.shape[-1])))[
        0
    ]
    x = actor.layers(actor.layer_norm(x) if chosen["layer_norm"] else x)
    return x.clamp(-2, 2).reshape(*steps.shape[:-1], 1).detach()


@pytest.mark.parametrize("batch", [(), (1,), (3,), (11,), (20,), (70,), (2, 5)])
@pytest.mark.parametrize("rnn_type", ["lstm", "gru"])
@pytest.mark.parametrize("more", [{}, {"rnn_layers": 3, "sizes_before": (7,), "layer_norm": True}])
def test_act_step_and_forward_give_what_torchs_layers_give(batch, rnn_type, more):
    agent, steps = new_agent(rnn_type=rnn_type, **more), torch.randn(6, *batch, 3) * 3
    state = in_torch = None
    for obs, expected in zip(steps, by_torchs_layers(agent, steps), strict=True):
        action, state = agent.step(obs, state)
        tensor, in_torch = agent(obs, in_torch)
        for found in action, tensor, agent.act(obs.double().numpy()):
            assert_close(found, expected)
        assert_close(state, in_torch)
    assert agent._action_kernel.read_module() is not None


def test_threads_share_a_large_batch_with_its_states():
    agent, steps = new_agent(features=40, rnn_size=128), torch.randn(2, 700, 40)
    torch.set_num_threads(2)
    assert_close([agent.act(obs) for obs in steps], by_torchs_layers(agent, steps))


@pytest.mark.parametrize("actions", [Discrete(4, start=2), MultiDiscrete([2, 3])])
def test_discrete_actions(actions):
    agent, obs = new_agent(actions), torch.randn(30, 3) * 5
    assert_same(agent.act(obs), agent(obs)[0].numpy())
    agent.reset()
    assert agent.act(obs[0]) in actions and agent.act(obs[0], False) in actions


def test_reset_starts_only_the_flagged_rows_anew_and_nan_stays_in_its_row():
    agent, obs = new_agent(), np.random.default_rng(0).normal(size=(3, 3))
    first, state = agent.step(obs)
    agent.act(np.where([[True], [False], [False]], np.nan, obs))
    assert np.isnan(copy.deepcopy(agent).act(obs)).ravel().tolist() == [True, False, False]
    agent.reset(torch.tensor([True, True, False]))
    assert_same(agent.act(obs), np.concatenate([first[:2], agent.step(obs, state)[0][2:]]))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_state_of_another_batch_size_is_refused_and_kept(backend, monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", backend)
    agent, obs = new_agent(), torch.randn(4, 3)
    agent.act(obs)
    _, state = agent.step(obs)
    for use in lambda: agent.act(obs[:2]), lambda: agent.step(obs[0], state):
        with pytest.raises(ValueError, match=r"state has shape \(4, 26\).*another batch size"):
            use()
    with pytest.raises(ValueError, match="dones needs one value per row"):
        agent.reset([True, False])
    assert_same(agent.act(obs), agent.step(obs, torch.tensor(state).double())[0])


def test_the_kernel_follows_weights_hooks_and_a_compiled_forward_agrees():
    agent, obs = new_agent(), torch.randn(4, 3)
    _, state = agent.step(obs)
    agent.actor.cells[0].from_state.weight = nn.Parameter(torch.randn(52, 13))
    compiled = torch.compile(agent, fullgraph=True, backend="aot_eager")
    assert_close(agent.step(obs, state)[0], compiled(obs, torch.tensor(state))[0])
    agent.actor.cells[0].from_state.register_forward_hook(lambda *call: call[2] * 0)
    assert_close(agent.step(obs, state)[0], agent(obs, state)[0])


@pytest.mark.parametrize(
    "more", [{}, {"sizes_before": (7,), "concat_input": True, "concat_output": True}]
)
def test_remap_and_keeping_outputs_keep_its_actions(more, tmp_path):
    agent, steps = new_agent(**more), torch.randn(5, 2, 3)
    expected = [agent.act(obs) for obs in steps]
    with torchnorm.keeping_outputs(agent):
        agent.obs_norm.update(torch.randn(500, 3) * 3)
    torchnorm.save(torchnorm.remap(agent, [2, None, 0, 1]), tmp_path / "agent.pt")
    loaded = torchnorm.load(tmp_path / "agent.pt")
    assert_close([loaded.act(obs[:, [2, 0, 0, 1]]) for obs in steps], expected)


def test_it_is_evaluated_verified_and_diagnosed_and_its_own_state_stays(tmp_path):
    agent, env = new_agent(), gym.make("Pendulum-v1")
    obs, total, log = env.reset(seed=0)[0], 0, []
    for _ in range(200):
        log.append((obs, action := agent.act(obs)))
        obs, reward, *_ = env.step(action)
        total += reward
    untouched = copy.deepcopy(agent)
    assert torchnorm.evaluate(agent, "Pendulum-v1", 2).returns[0] == pytest.approx(total)
    batch = gym.make_vec("Pendulum-v1", 2, "sync")
    assert torchnorm.evaluate(agent, batch, 4).returns[0] == pytest.approx(total, 1e-3)
    torchnorm.save(agent, path := tmp_path / "agent.pt", env="Pendulum-v1", step_model=3000)
    report = torchnorm.verify(path)
    assert report.ok and not report.unchecked
    assert_same(agent.act(obs), untouched.act(obs))
    assert torchnorm.load(path).step_model.count > 2900
    observations, actions = map(np.array, zip(*log, strict=True))
    assert torchnorm.diagnose(path, observations, actions=actions).fits


def test_what_cannot_keep_a_memory_refuses_it_by_name():
    with pytest.raises(TypeError, match="RecurrentAgent cannot be trained"):
        PPO("Pendulum-v1", agent=new_agent())
    with pytest.raises(TypeError, match="has a memory"):
        torchnorm.fuse(new_agent())
    with pytest.raises(TypeError, match="For TorchScript"):
        torch.jit.script(new_agent())
