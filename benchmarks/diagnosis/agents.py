"""Real agents' statistics and rollouts. They are trained once, and kept in `runs/diagnosis`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

from torchnorm import ObsNorm
from torchnorm.training import PPO

FOLDER = Path("runs/diagnosis")
EPISODES = 5
STOPS = 2048, 12_288, 51_200
COMMON = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Hopper-v5", "Walker2d-v5")
ONLY_FITTED = ("MountainCarContinuous-v0", "LunarLander-v3", "BipedalWalker-v3", "Reacher-v5")
ONLY_FITTED += ("HalfCheetah-v5", "Swimmer-v5", "InvertedPendulum-v5")
NEVER_FITTED = ("InvertedDoublePendulum-v5", "Pusher-v5")


class Case(NamedTuple):
    name: str
    norm: ObsNorm
    observations: np.ndarray  # of the deterministic policy


def for_fitting() -> Iterator[Case]:
    for env_id in COMMON + ONLY_FITTED:
        yield from stops_of_a_run(env_id, 1, (2048, 6144, 12_288, 24_576, 51_200))
    for env_id, seed in itertools.product(COMMON, (21, 22)):
        yield from stops_of_a_run(env_id, seed, STOPS)


def held_out() -> Iterator[Case]:
    runs = [*itertools.product(COMMON, (31, 32)), *itertools.product(NEVER_FITTED, (31,))]
    for env_id, seed in runs:
        yield from stops_of_a_run(env_id, seed, STOPS)


def stops_of_a_run(env_id: str, seed: int, stops: tuple[int, ...]) -> Iterator[Case]:
    path = FOLDER / f"{env_id}-{seed}.pt"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(dict(train(env_id, seed, stops)), path)
    space = gym.make(env_id).observation_space
    for stop, saved in torch.load(path, weights_only=True).items():
        norm = ObsNorm(space)
        norm.load_state_dict(saved["state"])
        yield Case(f"{env_id}, seed {seed}, step {stop}", norm, saved["observations"].numpy())


def train(env_id: str, seed: int, stops: tuple[int, ...]) -> Iterator[tuple[int, dict]]:
    quick = {"num_envs": 8, "num_steps": 256, "num_minibatches": 8, "learning_rate": 1e-3}
    trainer = PPO(
        env_id, seed=seed, total_timesteps=stops[-1], progress=False, device="cpu", **quick
    )
    for stop in stops:
        agent = trainer.learn(stop - trainer.steps).agent
        state = {name: value.clone() for name, value in agent.obs_norm.state_dict().items()}
        observations = np.array(list(play(agent, gym.make(env_id), seed)), np.float64)
        yield stop, {"state": state, "observations": torch.from_numpy(observations)}


def play(agent, env: gym.Env, seed: int) -> Iterator[np.ndarray]:
    for episode in range(EPISODES):
        obs, ended = env.reset(seed=seed + episode)[0], False
        while not ended:
            yield obs.copy()
            obs, _, terminated, truncated, _ = env.step(agent.act(obs))
            ended = terminated or truncated
