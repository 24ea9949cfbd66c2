"""Evaluating, saving, verifying and exporting change nothing that training goes on with."""

import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.runs import lively_agent
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm import wrappers


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=5)


def policy():
    module = nn.Sequential(torchnorm.ObsNorm(3), nn.Linear(3, 1))
    module[0].update(torch.randn(9, 3))
    return module


def verify(module, env, path):
    torchnorm.save(module, path, env=pendulum, step_model=False)
    return torchnorm.verify(path, env, into=module)


TOOLS = {
    "evaluate": lambda module, env, path: torchnorm.evaluate(module, env, 2),
    "save": lambda module, env, path: torchnorm.save(module, path, env=env, step_model=False),
    "verify": verify,
}
ENVS = {
    "single": pendulum,
    "sync": lambda: gym.vector.SyncVectorEnv([pendulum] * 2),
    "async": lambda: gym.vector.AsyncVectorEnv([pendulum] * 2),
}


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("tool", TOOLS)
def test_training_meets_the_episodes_that_it_would_have_met(tool, kind, tmp_path):
    used, untouched = ENVS[kind](), ENVS[kind]()
    used.reset(seed=5), untouched.reset(seed=5)
    TOOLS[tool](policy(), used, tmp_path / "a.pt")
    assert_same(used.reset()[0], untouched.reset()[0])
    used.close(), untouched.close()


class SeedsEverything(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return super().reset(seed=seed)


class Sampling(nn.Sequential):
    def forward(self, obs):
        return super().forward(obs) + 0 * torch.randn_like(obs[:, :1])


@pytest.mark.parametrize("tool", [*TOOLS, "export"])
def test_the_global_generators_stay(tool, tmp_path):
    def states():
        return [random.getstate()[1], np.random.get_state()[1:3], torch.get_rng_state()]

    module = Sampling(*policy())
    before = states()
    if tool == "export":
        torchnorm.export(module, tmp_path / "a.pt", 3)
    else:
        TOOLS[tool](module, lambda: SeedsEverything(pendulum()), tmp_path / "a.pt")
    assert_same(states(), before)


@pytest.mark.parametrize("library", [wrappers, gym.wrappers])
@pytest.mark.parametrize("is_batch", [False, True])
def test_wrappers_learn_nothing_and_returns_are_raw(library, is_batch):
    module, make = library.vector if is_batch else library, ENVS["sync" if is_batch else "single"]
    env, actor = module.NormalizeReward(module.NormalizeObservation(make())), nn.Linear(3, 1)
    nn.init.zeros_(actor.weight)
    env.reset(seed=0)
    for _ in range(3):
        env.step(env.action_space.sample())

    def state():
        returns = env.accumulated_reward if is_batch else env.discounted_reward
        moments = [(x.mean, x.var, x.count) for x in (env.env.obs_rms, env.return_rms)]
        return copy.deepcopy([returns, moments])

    before = state()
    played = torchnorm.evaluate(actor, env, 2)
    assert_same(state(), before)
    assert_close(played.returns, torchnorm.evaluate(actor, make, 2).returns)
    env.reset()
    assert env.env.obs_rms.count > before[1][0][2]


@pytest.mark.parametrize("make", [policy, lambda: lively_agent(env=pendulum())])
def test_verify_gives_a_module_that_has_trained_on_its_state_back(make, tmp_path):
    names = {"actions": ["torque"]}
    torchnorm.save(make(), tmp_path / "a.pt", env=pendulum, names=names)
    newer = make()
    before, weights = snapshot(newer), list(newer.parameters())
    assert torchnorm.verify(tmp_path / "a.pt", into=newer).ok
    assert_same(snapshot(newer), before)
    assert all(a is b for a, b in zip(newer.parameters(), weights, strict=True))
    assert getattr(newer, "names", None) is None and getattr(newer, "step_model", None) is None


def test_a_name_cannot_send_control_codes_through_a_printed_report(tmp_path):
    names, module = {"observations": ["a\x1b[2J", "b", "c"]}, policy()
    torchnorm.save(module, tmp_path / "a.pt", env=pendulum, names=names, step_model=False)
    swapped = gym.wrappers.TransformObservation(pendulum(), lambda x: x[[1, 0, 2]], None)
    assert "a\\x1b[2J" in str(torchnorm.verify(tmp_path / "a.pt", swapped, into=module))
