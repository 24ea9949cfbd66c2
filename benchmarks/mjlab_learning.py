"""Our PPO beside rsl_rl's on mjlab's cartpole, both with the task's own settings. It needs mjlab.

The score is the mean reward per second of the deterministic policy, which is 1 at most.
"""

import contextlib
import dataclasses
import io
import statistics
import warnings

import torch
import tyro
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_rl_cfg

from examples.ppo_mjlab import make_env, settings
from torchnorm.training import PPO

TASK, PLAYED_STEPS = "Mjlab-Cartpole-Balance", 400


def train_ours(env, iterations, seed):
    options = settings(TASK)
    steps = iterations * options["num_steps"] * env.num_envs
    trainer = PPO(env_fn=lambda: env, total_timesteps=steps, seed=seed, progress=False, **options)
    return trainer.learn().agent


def train_theirs(env, iterations, seed):
    env.seed(seed)
    config = dataclasses.asdict(load_rl_cfg(TASK))
    with contextlib.redirect_stdout(io.StringIO()):
        runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env), config, None, env.device)
        runner.learn(iterations, init_at_random_ep_len=True)
    return runner.get_inference_policy()


@torch.inference_mode()
def score(policy, env):
    obs, total = env.reset(seed=12345)[0], 0.0
    for _ in range(PLAYED_STEPS):
        obs, reward, *_ = env.step(policy(obs))
        total += reward.mean().item()
    return total / (PLAYED_STEPS * env.step_dt)


def main(num_envs: int = 128, iterations: int = 100, seeds: int = 5, device: str = "cpu") -> None:
    for name, train in ("torchnorm", train_ours), ("rsl_rl", train_theirs):
        scores = []
        for seed in range(seeds):
            with contextlib.redirect_stdout(io.StringIO()):
                env = make_env(TASK, num_envs, device)
            scores.append(score(train(env, iterations, seed), env))
            print(f"{name}, seed {seed}: {scores[-1]:.3f}", flush=True)
        error = statistics.stdev(scores) / seeds**0.5
        print(f"{name}: {statistics.fmean(scores):.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tyro.cli(main)
