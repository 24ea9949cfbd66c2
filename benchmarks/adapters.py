"""The adapters beside what they replace: `learning` takes half an hour, `speed` a few minutes."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro
from sb3_contrib import TQC
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from torchnorm.adapters.sb3 import normalized

SMALL_OFF_POLICY = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = {
    "PPO": {"env_id": "Hopper-v4", "envs": 8, "steps": 200_000, "episodes": 10},
    "SAC": {"env_id": "Pendulum-v1", "envs": 1, "steps": 8_000, "episodes": 30},
}
SIDES = ("VecNormalize", "normalized")


def make_model(name: str, side: str, seed: int):
    task = TASKS[name]
    algorithm, settings = {
        "PPO": (PPO, {"n_steps": 256, "batch_size": 256}),
        "SAC": (SAC, SMALL_OFF_POLICY),
    }[name]
    env = make_vec_env(task["env_id"], task["envs"], seed)
    if side == "VecNormalize":
        return algorithm("MlpPolicy", VecNormalize(env), seed=seed, device="cpu", **settings)
    return normalized(algorithm)("MlpPolicy", env, seed=seed, device="cpu", **settings)


def deterministic_return(model, env_id: str, episodes: int) -> float:
    env = make_vec_env(env_id, 10, seed=1000)
    if model.get_vec_normalize_env() is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        sync_envs_normalization(model.get_env(), env)
    return float(evaluate_policy(model, env, episodes)[0])


def learn(name: str, side: str, seed: int) -> dict:
    task = TASKS[name]
    model = make_model(name, side, seed).learn(task["steps"])
    return {
        "training": float(np.mean([episode["r"] for episode in model.ep_info_buffer])),
        "deterministic": deterministic_return(model, task["env_id"], task["episodes"]),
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


def learning(seeds: tuple[int, ...] = (1, 2, 3), folder: Path = Path("runs/adapters")) -> None:
    """Returns with SB3. Each finished run is kept in `folder`, so this can be started again."""
    folder.mkdir(parents=True, exist_ok=True)
    print("| Task | With | Last 100 training episodes, by seed | Deterministic, by seed |")
    print("|---|---|---|---|")
    for name, task in TASKS.items():
        for side in SIDES:
            runs = [
                kept(folder / f"{name}-{side}-{seed}.json", learn, name, side, seed)
                for seed in seeds
            ]
            training, played = (
                ", ".join(f"{run[kind]:.0f}" for run in runs)
                for kind in ("training", "deterministic")
            )
            print(f"| {name}, {task['env_id']} | {side} | {training} | {played} |", flush=True)
    returns = kept(folder / "TQC.json", tqc_across_a_save)
    print(
        "\nTQC, Pendulum-v1:", ", ".join(f"{when} {value:.0f}" for when, value in returns.items())
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.extras.subcommand_cli_from_dict({"learning": learning})
