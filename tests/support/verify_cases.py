"""Environments, policies and random faults for `verify`. Nothing here knows how it decides."""

import functools
import importlib.util
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, flatdim
from torch import nn

import torchnorm
from tests.support.runs import short_run

ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softsign, nn.LeakyReLU, nn.Sigmoid]


class Six(gym.Env):
    """Six features with one distribution."""

    observation_space, action_space = Box(-np.inf, np.inf, (6,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.x = 0, self.np_random.normal(size=6).astype(np.float32)
        return self.x, {}

    def step(self, action):
        reward, self.steps = float(action[0] * self.x[0]), self.steps + 1
        self.x = self.np_random.normal(size=6).astype(np.float32)
        return self.x, reward, False, self.steps >= 20, {}


class Ball(gym.Env):
    """A falling ball, as a noisy picture and a state."""

    gravity, action_space = 9.8, Discrete(3)
    observation_space = Dict(
        image=Box(0, 255, (3, 12, 12), np.uint8), state=Box(-np.inf, np.inf, (4,))
    )

    def look(self):
        image = self.np_random.integers(20, 200, (3, 12, 12), np.uint8)
        image[:, int(self.state[1]) % 12, int(self.state[0]) % 12] = 220
        return {"image": image, "state": self.state.astype(np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform([4, 8, -1, -1], [8, 11, 1, 1])
        return self.look(), {}

    def step(self, action):
        self.state[2:] += 0.05 * np.array([action - 1, -self.gravity])
        self.state[:2] += 0.05 * self.state[2:]
        return self.look(), float(self.state[1]), bool(self.state[1] < 0), False, {}


def registered(name):
    return functools.partial(gym.make, name)


MAKERS = {
    "Pendulum": registered("Pendulum-v1"),
    "CartPole": registered("CartPole-v1"),
    "Hopper": registered("Hopper-v5" if "Hopper-v5" in gym.registry else "Hopper-v4"),
    "BipedalWalker": registered("BipedalWalker-v3"),
    "Dict with an image": Ball,
    "Six alike": Six,
}


def is_installed(name):
    needs = {"Hopper": "mujoco", "BipedalWalker": "Box2D"}.get(name, "gymnasium")
    return importlib.util.find_spec(needs) is not None


class Net(nn.Module):
    """A user's policy, which gives actions or logits."""

    def __init__(self, env, activation=nn.Tanh):
        super().__init__()
        self.norm = torchnorm.ObsNorm(env.observation_space)
        sizes = flatdim(env.observation_space), flatdim(env.action_space)
        self.layers = nn.Sequential(nn.Linear(sizes[0], 16), activation(), nn.Linear(16, sizes[1]))

    def forward(self, obs):
        x = self.norm(obs)
        parts = [x[key] for key in sorted(x)] if isinstance(x, dict) else [x]
        return self.layers(torch.cat([part.flatten(1) for part in parts], 1)).tanh()


def random_steps(env, count, seed):
    env.action_space.seed(seed)
    seen = [env.reset(seed=seed)[0]]
    for _ in range(count):
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if terminated or truncated else obs)
    if isinstance(obs, dict):
        return {key: np.stack([one[key] for one in seen]) for key in obs}
    return np.stack(seen)


def module_file(make, path, seed, activation=nn.Tanh):
    torch.manual_seed(seed)
    net = Net(env := make(), activation)
    net.norm.update(random_steps(env, 100, seed))
    torchnorm.save(net, path, env=make, overwrite=True)
    return net


def trainer_file(make, path, seed, steps=96, **options):
    trainer = short_run("ppo", env_fn=make, seed=seed, update_epochs=1, **options).learn(steps)
    torchnorm.save(trainer, path)
    return trainer.agent


class Changed(gym.ObservationWrapper):
    """`change` gets the flat entry `key`, or the whole observation, as float64."""

    def __init__(self, env, change, key=None):
        super().__init__(env)
        self.change, self.key = change, key

    def observation(self, obs):
        old = obs if self.key is None else obs[self.key]
        new = self.change(old.astype(float).ravel()).reshape(old.shape)
        new = (new.round().clip(0, 255) if old.dtype == np.uint8 else new).astype(old.dtype)
        return new if self.key is None else {**obs, self.key: new}


class Skip(gym.Wrapper):
    def __init__(self, env, frames):
        super().__init__(env)
        self.frames = frames

    def step(self, action):
        total = 0.0
        for _ in range(self.frames):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class ZScores(gym.ObservationWrapper):
    """With a normalizer's statistics, or else with running ones. Its name gives nothing away."""

    def __init__(self, env, norm=None):
        super().__init__(env)
        self.learns, self.norm = norm is None, norm or torchnorm.ObsNorm(env.observation_space)

    def observation(self, obs):
        z = self.norm.observe(obs) if self.learns else self.norm(obs)
        return {k: v.numpy() for k, v in z.items()} if isinstance(z, dict) else z.numpy()


class Unseeded(gym.Wrapper):
    """Does not repeat itself: in its start, by noise on its observations, or by sticky actions."""

    def __init__(self, env, how, rng):
        super().__init__(env)
        self.how, self.rng = how, rng

    def reset(self, *, seed=None, options=None):
        self.last = None
        return self.env.reset(seed=int(self.rng.integers(1 << 30)) if self.how == "start" else seed)

    def step(self, action):
        if self.how == "sticky" and self.last is not None and self.rng.random() < 0.25:
            action = self.last
        self.last = action
        obs, *rest = self.env.step(action)
        noise = self.rng.normal(0, 0.01, obs.shape) if self.how == "noise" else 0
        return (obs + noise).astype(obs.dtype), *rest


class OtherRounding(gym.ActionWrapper):
    """Stands in for another processor: every action is off by its last bit."""

    def action(self, action):
        return np.nextafter(action, np.zeros_like(action))


def with_gravity(env, factor):
    core = env.unwrapped
    if hasattr(core, "model"):
        core.model.opt.gravity[2] *= factor
    elif hasattr(core, "world"):
        core.world.gravity = (0, core.world.gravity[1] * factor)
    else:
        name = "g" if hasattr(core, "g") else "gravity"
        setattr(core, name, getattr(core, name) * factor)
    return env


class Fault(NamedTuple):
    make: Any
    cause: str
    expected: dict  # further fields of the finding


def planted(kind, make, norm, recorded, rng):
    """`recorded` are the probe's observations by key. They only tell which columns can show it."""
    keys = [key for key in recorded if kind != "sign" or key != "image"]
    key = keys[rng.integers(len(keys))]
    columns = recorded[key].reshape(len(recorded[key]), -1).astype(float)
    where = {"key": () if key is None else (key,)}
    if kind == "swap":
        i = j = 0
        while np.array_equal(columns[:, i], columns[:, j]):
            i, j = sorted(rng.choice(columns.shape[1], 2, replace=False).tolist())
        order = np.arange(columns.shape[1])
        order[[i, j]] = j, i
        expected = {**where, "features": (i, j), "sources": (j, i)}
        return Fault(lambda: Changed(make(), lambda x: x[order], key), "permuted", expected)
    if kind in ("scale", "sign", "offset"):
        i = int(rng.choice(np.flatnonzero(columns.any(0) | (kind == "offset"))))
        factors, offsets = np.ones(columns.shape[1]), np.zeros(columns.shape[1])
        if kind == "offset":
            offsets[i] = rng.choice([-1, 1]) * rng.uniform(0.1, 1) * (columns[:, i].std() or 1)
        else:
            factors[i] = -1 if kind == "sign" else rng.choice([0.9, 1.1])
        expected = {**where, "features": (i,)}
        return Fault(
            lambda: Changed(make(), lambda x: x * factors + offsets, key), "changed_units", expected
        )
    if kind == "double normalization":
        frozen = norm if rng.random() < 0.5 else None
        return Fault(lambda: ZScores(make(), frozen), "already_normalized", {})
    if kind == "gravity":
        factor = 1 + rng.choice([-1, 1]) * rng.uniform(0.05, 0.5)
        return Fault(lambda: with_gravity(make(), factor), "different_dynamics", {})
    frames = int(rng.integers(2, 5))
    return Fault(lambda: Skip(make(), frames), "different_dynamics", {"step": 1})


def recorded_observations(path, env):
    entries = torch.load(path, weights_only=True)["probe"]["trace"]["observations"]
    keys = (
        sorted(env.observation_space.keys()) if isinstance(env.observation_space, Dict) else [None]
    )
    return {key: entry.numpy() for key, entry in zip(keys, entries, strict=True)}


def is_named(report, cause, expected):
    found = [
        (f.cause, {name: getattr(f, name, None) for name in expected}) for f in report.findings
    ]
    return found == [(cause, expected)]
