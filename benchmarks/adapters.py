"""The adapters beside what they replace. `speed` takes two minutes, and `learning` thirty."""

import copy
import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import tyro
from rsl_rl.modules import EmpiricalNormalization
from sb3_contrib import TQC
from skrl.resources.preprocessors.torch import RunningStandardScaler
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from benchmarks.machine import describe_machine
from benchmarks.timing import race
from torchnorm.adapters import rsl_rl, skrl
from torchnorm.adapters.sb3 import normalized


@dataclass
class Task:
    algorithm: type
    settings: dict
    env_id: str
    envs: int
    steps: int
    episodes: int  # to evaluate on
    seeds: int
    rounds: int  # of `speed`
    timed_steps: int  # in one round


SMALL_OFF_POLICY = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = {
    "PPO": Task(
        PPO,
        {"n_steps": 256, "batch_size": 256},
        "Hopper-v4",
        envs=8,
        steps=200_000,
        episodes=10,
        seeds=3,
        rounds=9,
        timed_steps=2048,
    ),
    "SAC": Task(
        SAC,
        SMALL_OFF_POLICY,
        "Pendulum-v1",
        envs=1,
        steps=8_000,
        episodes=30,
        seeds=6,
        rounds=61,
        timed_steps=15,
    ),
}
# SB3's defaults: the smallest batches, where a normalizer in every forward pass costs most.
DEFAULT_PPO = replace(TASKS["PPO"], settings={}, envs=1)
SIDES = ("VecNormalize", "normalized")


def make_model(task: Task, side: str, seed: int):
    env = make_vec_env(task.env_id, task.envs, seed)
    settings = {"seed": seed, "device": "cpu", **copy.deepcopy(task.settings)}
    if side == "VecNormalize":
        return task.algorithm("MlpPolicy", VecNormalize(env), **settings)
    return normalized(task.algorithm)("MlpPolicy", env, **settings)


def deterministic_return(model, env_id: str, episodes: int) -> float:
    env = make_vec_env(env_id, 10, seed=1000)
    if model.get_vec_normalize_env() is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        sync_envs_normalization(model.get_env(), env)
    return float(evaluate_policy(model, env, episodes)[0])


def learn(task: Task, side: str, seed: int) -> dict:
    model = make_model(task, side, seed).learn(task.steps)
    return {
        "training": float(np.mean([episode["r"] for episode in model.ep_info_buffer])),
        "deterministic": deterministic_return(model, task.env_id, task.episodes),
    }


def tqc_across_a_save() -> dict:
    """Deterministic returns before a save, and every 500 steps after loading it."""
    env = make_vec_env("Pendulum-v1", seed=1)
    model = normalized(TQC)("MlpPolicy", env, seed=1, device="cpu", **SMALL_OFF_POLICY).learn(8_000)
    returns = {"saved": deterministic_return(model, "Pendulum-v1", 30)}
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.zip")
        model.save_replay_buffer(f"{folder}/buffer.pkl")
        model = normalized(TQC).load(f"{folder}/model.zip", make_vec_env("Pendulum-v1", seed=2))
        model.load_replay_buffer(f"{folder}/buffer.pkl")
    returns["loaded"] = deterministic_return(model, "Pendulum-v1", 30)
    for steps in range(500, 2001, 500):
        model.learn(500, reset_num_timesteps=False)
        returns[f"+{steps}"] = deterministic_return(model, "Pendulum-v1", 30)
    return returns


def kept(file: Path, run, *args) -> dict:
    if not file.exists():
        file.write_text(json.dumps(run(*args)))
    return json.loads(file.read_text())


def learning(folder: Path = Path("runs/adapters")) -> None:
    """Returns with SB3. Each finished run is kept in `folder`, so this can be started again."""
    folder.mkdir(parents=True, exist_ok=True)
    print("| Task | With | Last 100 training episodes, by seed | Deterministic, by seed |")
    print("|---|---|---|---|")
    for name, task in TASKS.items():
        for side in SIDES:
            runs = [
                kept(folder / f"{name}-{side}-{seed}.json", learn, task, side, seed)
                for seed in range(1, task.seeds + 1)
            ]
            training, played = (
                ", ".join(f"{run[kind]:.0f}" for run in runs)
                for kind in ("training", "deterministic")
            )
            print(f"| {name}, {task.env_id} | {side} | {training} | {played} |", flush=True)
    returns = kept(folder / "TQC.json", tqc_across_a_save)
    print(
        "\nTQC, Pendulum-v1:", ", ".join(f"{when} {value:.0f}" for when, value in returns.items())
    )


def sb3_speed_ratios(task: Task) -> np.ndarray:
    """Our steps per second over `VecNormalize`'s, for each round of training both in turn."""
    models = {side: make_model(task, side, seed=1).learn(200) for side in SIDES}
    seconds = {side: [] for side in SIDES}
    for round_ in range(task.rounds):
        for side in SIDES if round_ % 2 else reversed(SIDES):
            start = time.process_time()
            models[side].learn(task.timed_steps, reset_num_timesteps=False)
            seconds[side].append(time.process_time() - start)
    return np.divide(seconds["VecNormalize"], seconds["normalized"])


def drop_in_times(rows: int, features: int) -> dict[str, dict]:
    x = torch.randn(rows, features) * 3 + 5

    def with_rsl_rl(norm):
        return {
            "learn and normalize": lambda: (norm.update(x), norm(x)),
            "normalize": lambda: norm(x),
        }

    def with_skrl(norm):
        return {"learn and normalize": lambda: norm(x, train=True), "normalize": lambda: norm(x)}

    calls = {
        "rsl_rl": [
            with_rsl_rl(kind(features))
            for kind in (EmpiricalNormalization, rsl_rl.EmpiricalNormalization)
        ],
        "skrl": [
            with_skrl(kind(features, device="cpu"))
            for kind in (RunningStandardScaler, skrl.RunningStandardScaler)
        ],
    }
    return {
        f"{library}, {job}": race({"original": original[job], "drop-in": drop_in[job]})
        for library, (original, drop_in) in calls.items()
        for job in original
    }


def speed() -> None:
    """The drop-ins beside their originals, and `normalized` beside `VecNormalize`."""
    print(describe_machine())
    print("\n| Case | Batch | Original, µs | Drop-in, µs | Ratio |\n|---|---|---|---|---|")
    for rows, features in (4096, 48), (98304, 48), (4096, 235), (64, 48):
        for case, times in drop_in_times(rows, features).items():
            original, drop_in = (times[name]["median_us"] for name in ("original", "drop-in"))
            cells = f"{original:.0f} | {drop_in:.0f} | {original / drop_in:.1f}"
            print(f"| {case} | {rows} x {features} | {cells} |")
    print("\n| Task | Speed over VecNormalize's | Quartiles |\n|---|---|---|")
    for name, task in {**TASKS, "PPO with SB3's defaults": DEFAULT_PPO}.items():
        low, median, high = np.percentile(sb3_speed_ratios(task), [25, 50, 75])
        print(f"| {name}, {task.env_id} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "learning": learning})
