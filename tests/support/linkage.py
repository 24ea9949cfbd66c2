"""A robot whose joints differ, pull at each other, and obey known linear rules."""

import gymnasium as gym
import numpy as np
import torch

from torchnorm import StepModel

JOINTS = ["hip", "knee", "ankle", "toe"]
TERMS = ["joint_pos", "joint_vel", "actions"]
FEATURES = ["tilt/0", *(f"{term}/{joint}" for term in TERMS for joint in JOINTS), "command/0"]
NAMES = {"observations": FEATURES, "actions": JOINTS}
POSITIONS, SPEEDS, ECHOES = np.arange(1, 13).reshape(3, 4)
SPRINGS = np.diag([8.0, 20, 35, 60]) - np.diag([5.0, 2, 9], 1) - np.diag([5.0, 2, 9], -1)


class Linkage(gym.Env):
    """`seen` changes its observations, and `driven` the actions. It does not repeat itself."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (len(FEATURES),))
    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, seen=np.copy, driven=np.copy, mass=1.0, substeps=1, seed=0):
        self.seen, self.driven, self.mass, self.substeps = seen, driven, mass, substeps
        self.random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.q, self.v = self.random.normal(0, 0.2, (2, 4))
        self.tilt, self.command, self.time = 0.0, self.random.normal(), 0
        return self.look(np.zeros(4)), {}

    def look(self, action):
        state = np.hstack([self.tilt, self.q, self.v])
        state += self.random.normal(0, 0.005, 9)
        return self.seen(np.hstack([state, action, self.command])).astype(np.float32)

    def step(self, action):
        for _ in range(self.substeps):
            force = [10, 14, 20, 30] * self.driven(action) - SPRINGS @ self.q - 2 * self.v
            self.v = self.v + 0.05 * force / self.mass
            self.q = self.q + 0.05 * self.v
            self.tilt = 0.8 * self.tilt + 0.1 * self.v @ [1, -0.5, 0.2, 0]
        self.time += 1
        return self.look(action), -float(self.q @ self.q), False, self.time == 100, {}


def random_log(steps=400, **faults):
    env, rows, ended = Linkage(**faults), [], True
    for action in np.random.default_rng(steps).uniform(-1, 1, (steps, 4)):
        obs = env.reset()[0] if ended else rows[-1][-1]
        next_obs, _, _, ended, _ = env.step(action)
        rows.append((obs, action, ended, next_obs))
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(("observations", "actions", "ended"), columns, strict=False))


def fitted_model():
    log, model = random_log(5000, seed=1), StepModel(len(FEATURES), 4)
    obs = torch.tensor(log["observations"])
    model.update(obs[:-1], log["actions"][:-1], obs[1:], ~log["ended"][:-1])
    return model


def in_order(order, rows=(POSITIONS, SPEEDS)):
    places = np.arange(len(FEATURES))
    for row in rows:
        places[row] = row[list(order)]
    return lambda obs: obs[places]


def times(factor, features, offset=0.0):
    return lambda obs: np.where(np.isin(np.arange(len(obs)), features), obs * factor + offset, obs)
