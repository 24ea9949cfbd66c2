"""Fine-tunes one PPO agent on a harder task with two more features, in several ways.

HalfCheetah learns to hold commanded speeds of up to 1 m/s. Then it gets commands of up to 4 m/s, a
wind and a load, and sees those two. Each finished run is kept in `--folder`.
"""

import functools
import json
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro

import torchnorm
from benchmarks.machine import describe_machine
from torchnorm.agents import PPOAgent
from torchnorm.training import PPO

SETTINGS = {"num_envs": 8, "num_steps": 256, "num_minibatches": 8, "progress": False}
FIRST_STEPS, STEPS, POINTS, EPISODE = 600_000, 204_800, 20, 200
WAYS = "frozen", "moving", "keeping_outputs", "obs_count_limit"


class Commanded(gym.Wrapper):
    """The reward is 1 at the commanded speed, and 1 less for each m/s of error."""

    def __init__(self, is_hard: bool) -> None:
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=EPISODE))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (20 if is_hard else 18,), float)
        self._is_hard, self._mass = is_hard, self.unwrapped.model.body_mass[1].copy()

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        speed, wind, load = self.np_random.uniform([0, -30, 0], [1, 30, 6])
        self._extras = [4 * speed, wind, load] if self._is_hard else [speed]
        if self._is_hard:
            self.unwrapped.data.xfrc_applied[1, 0] = wind
            self.unwrapped.model.body_mass[1] = self._mass + load
        return np.append(obs, self._extras), info

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        reward = 1 - abs(info["x_velocity"] - self._extras[0])
        return np.append(obs, self._extras), reward, terminated, truncated, info


def observations_in(env: gym.Env, agent: PPOAgent, seed: int) -> np.ndarray:
    seen = []

    def act(obs):
        seen.append(obs)
        return agent.act(obs, deterministic=False)

    torchnorm.evaluate(act, env, episodes=50, seed=seed)
    return np.stack(seen)


def fine_tune(first: Path, way: str, seed: int) -> list[tuple[int, float]]:
    agent = torchnorm.remap(torchnorm.load(first), [*range(18), None, None])
    if way == "frozen":
        agent.obs_norm.freeze()
    if way == "keeping_outputs":
        seen = observations_in(Commanded(True), agent, seed)
        with torchnorm.keeping_outputs(agent):
            agent.obs_norm.limit_count(1e4)
            agent.obs_norm.update(seen)
    options = {**SETTINGS, "seed": seed, "total_timesteps": STEPS}
    options |= {"obs_count_limit": 1e4} if way == "obs_count_limit" else {}
    trainer = PPO(env_fn=functools.partial(Commanded, True), agent=agent, **options)
    return [(trainer.learn(STEPS // POINTS).steps, trainer.mean_return) for _ in range(POINTS)]


def draw(curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for way, runs in curves.items():
        steps, returns = runs[0, :, 0], runs[..., 1]
        mean, error = returns.mean(0), returns.std(0, ddof=1) / len(runs) ** 0.5
        axes.plot(steps, mean, label=way)
        axes.fill_between(steps, mean - error, mean + error, alpha=0.2)
    axes.set(xlabel="environment steps", ylabel="mean of the last 100 episodes")
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main(seeds: int = 5, folder: Path = Path("runs/fine_tuning"), plot: Path | None = None) -> None:
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    if not (first := folder / "first.pt").exists():
        easy = functools.partial(Commanded, False)
        torchnorm.save(
            PPO(env_fn=easy, total_timesteps=FIRST_STEPS, **SETTINGS).learn().agent, first
        )
    print(describe_machine(), "| Way | Mean over the run | At the end |", "|---|---|---|", sep="\n")
    curves = {}
    for way in WAYS:
        paths = [folder / f"{way}-{seed}.json" for seed in range(seeds)]
        for seed, path in enumerate(paths):
            if not path.exists():
                path.write_text(json.dumps(fine_tune(first, way, seed)))
        curves[way] = np.array([json.loads(path.read_text()) for path in paths])
        scores = curves[way][..., 1].mean(1), curves[way][:, -1, 1]
        cells = (f"{x.mean():.1f} ± {x.std(ddof=1) / seeds**0.5:.1f}" for x in scores)
        print(f"| {way} | {' | '.join(cells)} |", flush=True)
    if plot:
        draw(curves, plot)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tyro.cli(main)
