"""Memories and inputs in forms that would get lost: each is followed, or else refused."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from torchnorm.agents import PPOAgent, RecurrentAgent

BOX = gym.spaces.Box(-9, 9, (3,))


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


def recurrent_agent(env, **options):
    agent = RecurrentAgent(env.observation_space, env.action_space, rnn_size=8, **options)
    agent.obs_norm.update(env.observation_space.sample())
    agent.obs_norm.update(env.observation_space.sample())
    for weight in agent.parameters():
        nn.init.normal_(weight, 0, 0.4)
    return agent


class TwoArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 8), nn.Linear(8, 1)

    def forward(self, obs, h=None, c=None):
        h, c = self.cell(obs, None if h is None else (h, c))
        return self.head(h), h, c


class LearnedStart(TwoArguments):
    def forward(self, obs, hx=None):
        h, c = self.cell(obs, hx or (obs.new_ones(len(obs), 8),) * 2)
        return self.head(h), (h, c)


@pytest.mark.parametrize("kind", [TwoArguments, LearnedStart])
def test_a_state_that_cannot_be_passed_on_is_refused(kind, tmp_path):
    with pytest.raises(TypeError, match="cannot pass on"):
        torchnorm.evaluate(kind(), pendulum, 1)
    with pytest.raises(TypeError, match="cannot pass on"):
        torchnorm.export(kind(), tmp_path / "a.pt", 3)


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.frames = torch.zeros(1, 6)

    def forward(self, obs):
        self.frames = torch.cat([self.frames[:, 3:], obs], 1)
        return self.frames


def test_a_memory_that_only_a_child_can_reset_is_refused(tmp_path):
    policy = nn.Sequential(History(), nn.Linear(6, 1))
    with pytest.raises(TypeError, match="outermost module a reset"):
        torchnorm.evaluate(policy, pendulum, 2)
    policy(torch.ones(1, 3))
    with pytest.raises(TypeError, match="middle of an episode"):
        torchnorm.export(policy, tmp_path / "a.pt", 3)


def test_a_partial_of_act_is_reset_like_its_agent():
    agent = recurrent_agent(pendulum())
    partial = functools.partial(agent.act, deterministic=True)
    expected = torchnorm.evaluate(agent, pendulum, 3).returns
    assert torchnorm.evaluate(partial, pendulum, 3).returns == pytest.approx(expected)


def with_groups():
    space = gym.spaces.Dict(policy=BOX, teacher=BOX)
    return gym.wrappers.TransformObservation(
        pendulum(), lambda x: {"policy": -x, "teacher": x}, space
    )


def with_a_tuple():
    return gym.wrappers.TransformObservation(
        pendulum(), lambda x: (-x, x), gym.spaces.Tuple([BOX] * 2)
    )


@pytest.mark.parametrize("make", [with_groups, with_a_tuple])
def test_an_onnx_file_gets_the_entries_that_its_inputs_are_named_after(make, tmp_path):
    env = make()
    keys = {"actor_keys": ["teacher"]} if make is with_groups else {}
    agent = PPOAgent(env.observation_space, env.action_space, normalize_obs=False, **keys)
    for weight in agent.parameters():
        nn.init.normal_(weight, 0, 0.4)
    torchnorm.export(agent, path := tmp_path / "a.onnx")
    expected = torchnorm.evaluate(agent, make, 2).returns
    assert torchnorm.evaluate(path, make, 2).returns == pytest.approx(expected, abs=1e-2)


def test_torchscript_with_a_state_among_its_arguments_names_the_way_out(tmp_path):
    torchnorm.export(agent := recurrent_agent(pendulum()), path := tmp_path / "a.pt")
    with pytest.raises(TypeError, match='like="isaaclab"'):
        torchnorm.evaluate(torch.jit.load(path), pendulum, 1)
    with pytest.raises(ValueError, match="Leave out input_names"):
        torchnorm.export(agent, path, like="isaaclab", input_names={"h_in": "h"})


def test_an_onnx_policy_without_memory_takes_any_batch_and_is_never_filled(tmp_path):
    torchnorm.export(layer := nn.Linear(3, 1), tmp_path / "a.onnx", 3)
    policy, rows = torchnorm.load(tmp_path / "a.onnx"), np.ones((5, 3))
    assert policy.act(rows[0]) == pytest.approx(layer(torch.ones(3)).item())
    assert policy.act(rows).shape == (5, 1)
    torchnorm.save(policy, tmp_path / "a.pt")
    with pytest.raises(torchnorm.CheckpointError, match="Leave out into="):
        torchnorm.load(tmp_path / "a.pt", into=policy)
