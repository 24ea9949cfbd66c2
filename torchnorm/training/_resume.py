"""Continues a run from its file."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchnorm import files
from torchnorm.agents._base import unpack
from torchnorm.agents._compiled import uncompiled
from torchnorm.agents._files import agent_in
from torchnorm.envs import making
from torchnorm.envs.record import difference
from torchnorm.files import archive
from torchnorm.training._ppo import PPO
from torchnorm.training._sac import SAC
from torchnorm.training._trainer import Trainer

TRAINERS: dict[str, type[Trainer]] = {"ppo": PPO, "sac": SAC}


def resume(
    path: files.FilePath,
    env_id: str | None = None,
    *,
    env_fn: Callable[[], Any] | None = None,
    allow_other_env: bool = False,
    total_timesteps: int | None = None,
    agent: Any = None,
    device: str | torch.device | None = None,
    out: files.FilePath | None = None,
    overwrite: bool = False,
    log_dir: files.FilePath | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Trainer:
    """The trainer in `path`, at the very step where it was saved. Call `learn()` to go on.

    It warns about anything that keeps the run from being exact.

    Args:
        env_id: By default the file's environment is made again. One that has wrappers or is not
            registered must be given, by id or as `env_fn`.
        allow_other_env: Go on in an environment that differs from the file's.
        total_timesteps: A new length for the run, which also stretches its schedules.
        out: Where `learn` saves, which may be `path` itself. By default it saves nothing.
        agent: A subclassed or modified agent to load into. The rest is as for `PPO` and `SAC`.
    """
    content = archive.read(path)
    with files.blaming(path):
        if not archive.is_ours(content) or "trainer" not in content:
            raise ValueError("it holds no trainer. Only torchnorm.save(trainer, path) can resume.")
        saved = content["trainer"]
        if agent is None:
            agent = agent_in(content)
        else:
            agent = uncompiled(agent)
            agent._restore(*unpack(content))
            agent._fix_weights(content["agent"]["description"]["fixed"])
        kind = TRAINERS[agent._KIND]
        # Through the dataclass, so that a file can name hyperparameters and no other argument.
        config = dict(vars(kind._CONFIG(**saved["config"])))
    if total_timesteps is not None:
        if total_timesteps < saved["steps"]:
            raise ValueError(
                f"total_timesteps is the length of the whole run, which is at step "
                f"{saved['steps']} already; got {total_timesteps}."
            )
        config["total_timesteps"] = total_timesteps
    if env_id is None and env_fn is None:
        env_fn = making.factory_for(agent._env_record)
    else:
        env_fn = making.env_factory(env_id, env_fn)
    made = [env_fn()]  # the trainer's first, since `env_fn` may have only one to give
    making.require_raw(made[0])
    if not allow_other_env and (complaint := difference(agent._env_record, made[0])):
        made[0].close()
        raise ValueError(
            f"{complaint} Give the original with env_fn= or --env-fn, or accept the change with "
            "allow_other_env=True or --allow-other-env."
        )
    same_file = out is not None and os.path.exists(out) and os.path.samefile(out, path)
    trainer = kind(
        env_fn=lambda: made.pop() if made else env_fn(),
        agent=agent,
        device=device,
        out=out,
        overwrite=overwrite or same_file,
        log_dir=log_dir,
        progress=progress,
        distributed=distributed,
        **config,
    )
    with files.blaming(path):
        notes = _restore(trainer, saved)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return trainer


def _restore(trainer: Trainer, saved: dict[str, Any]) -> list[str]:
    trainer._restore_shared(saved)
    ranks = trainer._ranks
    if len(saved["ranks"]) != ranks.size:
        for env in trainer._envs:
            env._next_episode = trainer.steps + 1  # past every episode that was played
        return [
            f"The run had {len(saved['ranks'])} process(es) and now has {ranks.size}, so it is not "
            "exact: the unfinished rollout is dropped and new episodes start."
        ]
    local, notes = saved["ranks"][ranks.rank], []
    if local["storage"] is None:
        notes.append(
            "The file has no replay buffer, so the run is not exact: past experience is lost, "
            f"learning waits for {trainer.config.learning_starts} new steps, and returns may dip."
        )
    if lost := trainer._restore_local(local):
        notes.append(
            f"Environment(s) {lost} did not return to the saved state, so new episodes start there "
            "and the run is not exact. If episodes affect later ones, train with whole_history."
        )
    return notes
