"""gymnasium 0.29's habits, put back into whichever version is installed."""

import contextlib
import warnings

import gymnasium as gym
import pytest

from torchnorm import importers
from torchnorm.envs.simulators import RslRl, require_known, simulator_of
from torchnorm.envs.stack import normalized_by


def pendulum():
    return gym.make("Pendulum-v1")


def normalized_pendulum():
    return gym.wrappers.NormalizeObservation(pendulum())


@pytest.mark.filterwarnings("error:forwarded")
def test_recognizing_an_environment_makes_no_wrapper_forward_an_attribute(monkeypatch):
    def forward(wrapper, name):
        warnings.warn(f"forwarded {name}", stacklevel=2)
        return getattr(wrapper.env, name)

    env, forward.__module__ = pendulum(), "gymnasium.core"
    monkeypatch.setattr(gym.Wrapper, "__getattr__", forward, raising=False)
    require_known(env)
    assert simulator_of(env) is None
    vars(env.unwrapped).update(get_observations=None, num_actions=1, num_envs=1)
    assert isinstance(simulator_of(env), RslRl)


@pytest.mark.parametrize("make", [pendulum, normalized_pendulum])
def test_workers_without_has_wrapper_attr_survive_the_search_for_wrappers(make, monkeypatch):
    for cls in (gym.Env, gym.Wrapper):
        monkeypatch.delattr(cls, "has_wrapper_attr", raising=False)
    with contextlib.closing(gym.vector.AsyncVectorEnv([make] * 2, context="fork")) as envs:
        assert bool(normalized_by(envs, "observations")) == (make is normalized_pendulum)
        envs.reset(seed=0)
        if make is normalized_pendulum:
            assert importers.from_gymnasium(envs).obs_norm.running_count.min() > 2
