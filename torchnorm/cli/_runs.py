"""The commands that train."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchnorm import training
from torchnorm.cli._env_fn import import_env_fn
from torchnorm.cli._terminal import File, say
from torchnorm.training._config import PPOConfig, SACConfig


@dataclasses.dataclass(frozen=True)
class Run:
    env_id: str | None = None
    """A registered gymnasium environment."""
    env_fn: str | None = None
    """module:function that makes an environment of your own."""
    stop_at: int | None = None
    """End at this step, keeping the schedules of the whole run."""
    device: str | None = None
    """By default cuda if there is a GPU, else cpu."""
    log_dir: Path | None = None
    """A folder for TensorBoard logs."""
    overwrite: bool = False
    """Replace a file at --out that belongs to another run."""
    progress: bool = True
    """Show a progress bar."""


def train_ppo(out: Path, run: Run, hyperparameters: PPOConfig) -> None:
    """Train PPO. Under torchrun, all processes train one agent.

    Args:
        out: The file for the agent and all that resuming needs.
    """
    with _placement(run) as where:
        _learn(training.PPO(run.env_id, out=out, **where, **vars(hyperparameters)), run, out)


def train_sac(out: Path, run: Run, hyperparameters: SACConfig) -> None:
    """Train SAC.

    Args:
        out: The file for the agent and all that resuming needs.
    """
    with _placement(run) as where:
        _learn(training.SAC(run.env_id, out=out, **where, **vars(hyperparameters)), run, out)


def resume(
    file: File,
    /,
    run: Run,
    out: Path | None = None,
    total_timesteps: int | None = None,
    allow_other_env: bool = False,
) -> None:
    """Continue a run exactly where it stopped.

    Args:
        file: A file from `train`.
        out: Where to save; by default FILE itself.
        total_timesteps: A new length for the run, which also stretches its schedules.
        allow_other_env: Go on in an environment that differs from the file's.
    """
    out = out or file
    with _placement(run) as where:
        trainer = training.resume(
            file,
            run.env_id,
            out=out,
            total_timesteps=total_timesteps,
            allow_other_env=allow_other_env,
            **where,
        )
        _learn(trainer, run, out)


@contextlib.contextmanager
def _placement(run: Run) -> Iterator[dict[str, Any]]:
    """The trainer's arguments, inside torchrun's process group if there is one."""
    device, distributed = run.device, "TORCHELASTIC_RUN_ID" in os.environ
    with contextlib.ExitStack() as cleanup:
        if distributed:
            if on_gpu := torch.cuda.is_available() and device != "cpu":
                device = f"cuda:{os.environ['LOCAL_RANK']}"
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if on_gpu else "gloo")
            cleanup.callback(dist.destroy_process_group)
        yield {
            "env_fn": import_env_fn(run.env_fn),
            "device": device,
            "distributed": distributed,
            **{name: getattr(run, name) for name in ("log_dir", "overwrite", "progress")},
        }


def _learn(trainer: Any, run: Run, out: Path) -> None:
    total = trainer.config.total_timesteps
    if run.stop_at is not None and not trainer.steps <= run.stop_at <= total:
        raise ValueError(
            f"--stop-at must be between {trainer.steps} and {total}, got {run.stop_at}."
        )
    if trainer.steps >= total and trainer._ranks.rank == 0:
        say("The run is finished already. A larger --total-timesteps extends it.")
    with contextlib.closing(trainer):
        try:
            trainer.learn(None if run.stop_at is None else run.stop_at - trainer._goal)
        except (KeyboardInterrupt, SystemExit):
            if trainer._ranks.rank == 0:
                own_env = ["--env-fn", run.env_fn] if run.env_fn else []
                command = shlex.join(["torchnorm", "resume", str(out), *own_env])
                say(f"Interrupted at step {trainer.steps}. Go on with: {command}")
            raise
    if trainer._ranks.rank == 0:
        say(
            f"Saved {out} at step {trainer.steps} of {total}. "
            f"Mean return of the last 100 episodes: {trainer.mean_return:.1f}"
        )
