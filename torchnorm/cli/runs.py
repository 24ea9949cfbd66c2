"""The commands that train."""

import contextlib
import dataclasses
import inspect
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchnorm import files, training
from torchnorm.cli.named_code import imported, named_env
from torchnorm.cli.terminal import File, say
from torchnorm.files import archive
from torchnorm.training.config import Config
from torchnorm.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Run:
    env_id: str | None = None
    """A registered gymnasium environment."""
    env_fn: str | None = None
    """module:function that makes an environment of your own, or a batch."""
    env_kwargs: str | None = None
    """A JSON object of arguments for the environment of --env-id or --env-fn."""
    eval_env_fn: str | None = None
    """module:function that makes the environment for --eval-every. A batch needs it."""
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


def train_command(kind: type[Trainer], argv: Sequence[str] = ()) -> Callable[..., None]:
    """`argv` tells a flag that is given at its default from one that is left out."""

    def train(out: Path, run: Run, hyperparameters: Config, *, resume: bool = False) -> None:
        given = _given(hyperparameters, argv)
        with _placement(run) as where:
            if resume and files.resolved(out).exists():
                _learn(_requeued(kind, out, given, where), run, out)
            else:
                _learn(kind(out=out, **where, **given), run, out)

    train.__annotations__["hyperparameters"] = kind.ALGORITHM.CONFIG  # which gives the flags
    together = (
        "" if kind.ALGORITHM.HAS_REPLAY else " Under torchrun, all processes train one agent."
    )
    train.__doc__ = f"""Train {kind.__name__}.{together}

    Args:
        out: The file for the agent and all that resuming needs.
        resume: If --out exists, go on with its run, as a job that is requeued must.
    """
    return train


def _given(config: Config, argv: Sequence[str]) -> dict[str, Any]:
    defaults = vars(type(config)())
    flags = (word.partition("=")[0].replace("-", "_") for word in argv if word.startswith("--"))
    typed = {flag.removeprefix("__").removeprefix("no_") for flag in flags}
    typed.discard("num_envs")  # whose default leaves the number to a batch
    return {k: v for k, v in vars(config).items() if k in typed or v != defaults[k]}


def _requeued(
    kind: type[Trainer], out: Path, given: dict[str, Any], where: dict[str, Any]
) -> Trainer:
    """The run in `out`, if it is the one that the flags describe."""
    content = archive.read(out)
    saved = content.get("trainer") if archive.is_ours(content) else None
    if saved is None or saved["algorithm"] != kind.ALGORITHM.NAME:
        raise ValueError(f"{out} holds no run of {kind.__name__}. Choose another --out.")
    changeable = inspect.signature(training.resume).parameters
    stored = vars(kind.ALGORITHM.CONFIG(**saved["config"]))
    changes = {k: v for k, v in given.items() if v not in (None, stored[k])}
    if name := min(changes.keys() - changeable, default=None):
        raise ValueError(
            f"The run in {out} has {name}={stored[name]!r}, which cannot change to "
            f"{changes[name]!r}. For a new run, choose another --out."
        )
    if where["log_dir"] is None and isinstance(saved["log_dir"], str):
        where = {**where, "log_dir": files.resolved(out).parent / saved["log_dir"]}
    return training.resume(out, out=out, **where, **changes)


def resume(
    file: File,
    /,
    run: Run,
    out: Path | None = None,
    total_timesteps: int | None = None,
    allow_other_env: bool = False,
    *,
    learning_rate: float | None = None,
    eval_every: int | None = None,
    checkpoint_every: int | None = None,
    num_envs: int | None = None,
    compile: bool | None = None,
    ent_coef: float | None = None,
) -> None:
    """Continue a run exactly where it stopped.

    Args:
        file: A file from `train`.
        out: Where to save; by default FILE itself.
        total_timesteps: A new length for the run, which also stretches its schedules.
        allow_other_env: Go on in an environment that differs from the file's.
        learning_rate: A new rate. With annealing it is the rate at step 0, as before.
        eval_every: New steps between evaluations.
        checkpoint_every: New steps between saves.
        num_envs: A new number of environments, with which all episodes start anew.
        compile: Whether to use torch.compile from now on.
        ent_coef: A new weight of PPO's entropy bonus.
    """
    out = out or file
    with _placement(run) as where:
        trainer = training.resume(
            file,
            out=out,
            total_timesteps=total_timesteps,
            allow_other_env=allow_other_env,
            learning_rate=learning_rate,
            eval_every=eval_every,
            checkpoint_every=checkpoint_every,
            num_envs=num_envs,
            compile=compile,
            ent_coef=ent_coef,
            **where,
        )
        _learn(trainer, run, out)


@contextlib.contextmanager
def _placement(run: Run) -> Iterator[dict[str, Any]]:
    """The trainer's arguments, inside torchrun's process group if there is one."""
    device, distributed = run.device, "TORCHELASTIC_RUN_ID" in os.environ
    with contextlib.ExitStack() as cleanup:
        if distributed:
            if on_gpu := device != "cpu" and _can_use_gpus():
                device = f"cuda:{os.environ['LOCAL_RANK']}"
                torch.cuda.set_device(device)
            else:
                device = "cpu"
            dist.init_process_group("nccl" if on_gpu else "gloo")
            cleanup.callback(dist.destroy_process_group)
        yield {
            "env_fn": named_env(run.env_id, run.env_fn, run.env_kwargs),
            "eval_env_fn": run.eval_env_fn and imported("--eval-env-fn", run.eval_env_fn),
            "device": device,
            "distributed": distributed,
            **{name: getattr(run, name) for name in ("log_dir", "overwrite", "progress")},
        }


def _can_use_gpus() -> bool:
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus >= processes and dist.is_nccl_available():
        return True
    if gpus and os.environ["LOCAL_RANK"] == "0":
        few = f"There are {processes} processes but {gpus} GPU(s)"
        say(f"{few if gpus < processes else 'This torch has no NCCL'}, so all train on the CPU.")
    return False


def _say_how_to_go_on(trainer: Trainer, run: Run, out: Path) -> None:
    if trainer._out is None or (saved := trainer._out.steps) is None:
        say("Interrupted before anything was saved.")
        return
    flags = {"--env-fn": run.env_fn, "--eval-env-fn": run.eval_env_fn, "--log-dir": run.log_dir}
    flags["--device"] = run.device
    if run.env_fn:  # an id's arguments are in the file
        flags["--env-kwargs"] = run.env_kwargs
    words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    quoted = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    command = quoted(["torchnorm", "resume", str(out), *words])
    say(f"Interrupted. The file is at step {saved}. Go on with: {command}")


def _learn(trainer: Trainer, run: Run, out: Path) -> None:
    total = trainer.config.total_timesteps
    if run.stop_at is not None and not trainer.steps <= run.stop_at <= total:
        raise ValueError(
            f"--stop-at must be between {trainer.steps} and {total}, got {run.stop_at}."
        )
    if trainer.steps >= total and trainer.rank == 0:
        say("The run is finished already. A larger --total-timesteps extends it.")
    with contextlib.closing(trainer):
        try:
            reached = trainer._counters.goal
            trainer.learn(None if run.stop_at is None else run.stop_at - reached)
        except (KeyboardInterrupt, SystemExit):
            if trainer.rank == 0:
                with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
                    _say_how_to_go_on(trainer, run, out)
            raise
    if trainer.rank == 0:
        say(
            f"Saved {out} at step {trainer.steps} of {total}. "
            f"Mean return of up to 100 last episodes: {trainer.mean_return:.1f}"
        )
