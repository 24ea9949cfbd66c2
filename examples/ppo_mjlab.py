"""Trains one of mjlab's tasks with torchnorm's PPO and the task's own settings. It needs mjlab.

    python examples/ppo_mjlab.py --task Mjlab-Velocity-Flat-Unitree-Go1 --out runs/go1.pt

Run the same command again to go on after an interruption. At the end the policy is exported, which
needs the extra `onnx`. The logs need `tensorboard`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

import torchnorm
from torchnorm.training import PPO, resume


@dataclass
class Args:
    task: str = "Mjlab-Cartpole-Balance"
    out: Path = Path("runs/mjlab.pt")
    num_envs: int = 1024
    iterations: int | None = None
    """By default as many as the task's config has."""
    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"


def make_env(task, num_envs, device):
    config = load_env_cfg(task)
    config.scene.num_envs = num_envs
    return ManagerBasedRlEnv(config, device=device)


def settings(task):
    """The task's config for rsl_rl, in torchnorm's names."""
    run = load_rl_cfg(task)
    ppo = run.algorithm
    return {
        "actor_keys": run.obs_groups["actor"],
        "critic_keys": run.obs_groups["critic"],
        "hidden_sizes": run.actor.hidden_dims,
        "critic_sizes": run.critic.hidden_dims,
        "activation": run.actor.activation,
        "init_std": run.actor.distribution_cfg["init_std"],
        "normalize_obs": run.actor.obs_normalization,
        "normalize_reward": False,
        "clip_actions": run.clip_actions,
        "num_steps": run.num_steps_per_env,
        "num_minibatches": ppo.num_mini_batches,
        "update_epochs": ppo.num_learning_epochs,
        "learning_rate": ppo.learning_rate,
        "adaptive_kl": ppo.desired_kl if ppo.schedule == "adaptive" else None,
        "anneal_lr": False,
        "gamma": ppo.gamma,
        "gae_lambda": ppo.lam,
        "clip_coef": ppo.clip_param,
        "clip_vloss": ppo.use_clipped_value_loss,
        "vf_coef": 2 * ppo.value_loss_coef,
        "ent_coef": ppo.entropy_coef,
        "max_grad_norm": ppo.max_grad_norm,
    }


if __name__ == "__main__":
    args = tyro.cli(Args)
    env, options = make_env(args.task, args.num_envs, args.device), settings(args.task)
    iterations = args.iterations or load_rl_cfg(args.task).max_iterations
    run = {
        "env_fn": lambda: env,
        "total_timesteps": iterations * options["num_steps"] * args.num_envs,
        "out": args.out,
        "log_dir": args.out.with_suffix(""),
        "compile": args.device != "cpu",
    }
    trainer = (
        resume(args.out, **run) if args.out.exists() else PPO(seed=args.seed, **run, **options)
    )
    torchnorm.export(trainer.learn().agent, args.out.with_suffix(".onnx"))
    print(f"mean return: {trainer.mean_return:.1f}")
