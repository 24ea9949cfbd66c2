"""Plays RL Zoo agents with their statistics, with statistics learned again, and without any.

`--folder` holds each agent's zip, and its `vecnormalize.pkl` under the same name.
"""

import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

from torchnorm.agents.base import Agent
from torchnorm.importers import agent_from_sb3

AGENTS = {"ppo-Hopper-v3": "Hopper-v4", "a2c-Pendulum-v1": "Pendulum-v1"}
EPISODES, EPISODES_TO_LEARN = 5, 100


def returns(agent: Agent, env: gym.Env, episodes: int) -> list[float]:
    totals = [0.0] * episodes
    for episode in range(episodes):
        (obs, _), is_over = env.reset(seed=episode), False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            totals[episode] += float(reward)
            is_over = terminated or truncated
    return totals


def main(folder: Path = Path("../shared/zoo")) -> None:
    print("| Agent | With its statistics | Without any | In a new wrapper | Later in it |")
    print("|---|---|---|---|---|")
    for name, env_id in AGENTS.items():
        whole = agent_from_sb3(folder / f"{name}.zip", folder / f"{name}.pkl")
        bare = agent_from_sb3(folder / f"{name}.zip", stats=False)
        plain = [returns(agent, gym.make(env_id), EPISODES) for agent in (whole, bare)]
        wrapped = gym.wrappers.NormalizeObservation(gym.make(env_id))
        learning = returns(bare, wrapped, EPISODES_TO_LEARN)
        columns = *plain, learning[:EPISODES], learning[-EPISODES:]
        cells = (f"{np.mean(column):.0f} ± {np.std(column):.0f}" for column in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tyro.cli(main)
