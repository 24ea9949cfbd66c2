"""Continues a run from its file."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torchnorm import files, options
from torchnorm._compat.torch_internals import uncompiled
from torchnorm.agents.base import Agent, agent_in, fix_weights, restore_agent
from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv
from torchnorm.envs.record import difference, is_same, record_of, texts_to_keep, with_arguments
from torchnorm.envs.simulators import is_batched
from torchnorm.files import archive
from torchnorm.info.probe import probe_if_usable
from torchnorm.training.algorithms import TRAINERS
from torchnorm.training.callbacks import Callback
from torchnorm.training.trainer import Trainer

_AS_IN_OLDER_FILES = {"bootstrap_terminated": False, "stagger_episodes": False}


def resume(
    path: files.FilePath,
    env_id: str | None = None,
    *,
    env_fn: MakeEnv | None = None,
    allow_other_env: bool = False,
    total_timesteps: int | None = None,
    learning_rate: float | None = None,
    eval_every: int | None = None,
    checkpoint_every: int | None = None,
    num_envs: int | None = None,
    compile: bool | None = None,
    ent_coef: float | None = None,
    eval_env_fn: MakeEnv | None = None,
    agent: nn.Module | None = None,
    callbacks: Iterable[Callback] = (),
    device: str | torch.device | None = None,
    out: files.FilePath | None = None,
    overwrite: bool = False,
    log_dir: files.FilePath | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Trainer:
    """The trainer in `path`, at the very step where it was saved. Call `learn()` to go on.

    It warns about anything that keeps the run from being exact. A hyperparameter that is None
    stays as the file has it.

    Args:
        path: A file that a trainer wrote to `out`, or that `torchnorm.save(trainer, path)` wrote.
        env_id: By default the file's environment is made again. One that has wrappers or is not
            registered must be given, by id or as `env_fn`.
        env_fn: A function that makes the environment, in place of `env_id`.
        allow_other_env: Go on in an environment that differs from the file's.
        total_timesteps: A new length for the run, which also stretches its schedules.
        learning_rate: A new rate. With annealing it is the rate at step 0, as before.
        eval_every: A new number of steps between evaluations.
        checkpoint_every: A new number of steps between saves to `out`.
        num_envs: With a new number all episodes start anew. A batched simulator sets it itself.
        compile: Whether to use `torch.compile` from here on.
        ent_coef: A new weight of PPO's entropy bonus.
        eval_env_fn: A function that makes the environment for evaluations.
        agent: A subclassed or modified agent to load into.
        callbacks: They are not stored in the file, so give them again.
        device: Where to train. It may differ from the device that saved the file.
        out: Where `learn` saves, which may be `path` itself. By default it saves nothing.
        overwrite: Let `out` replace a file other than `path`.
        log_dir: A folder for TensorBoard's logs. By default nothing is logged.
        progress: Show a progress bar.
        distributed: Train together with all ranks of the default process group (PPO only).
    """
    allow_other_env = options.flag("allow_other_env", allow_other_env)
    overwrite = options.flag("overwrite", overwrite)
    content = archive.read(path)
    with files.blaming(path):
        if not archive.is_ours(content) or "trainer" not in content:
            raise ValueError("it holds no trainer. Only torchnorm.save(trainer, path) can resume.")
        saved, loaded = content["trainer"], _loaded_agent(content, copy.deepcopy(uncompiled(agent)))
        kind = TRAINERS[saved["algorithm"]]
        # Through the dataclass, so that a file can name hyperparameters and no other argument.
        config = dict(vars(kind.ALGORITHM.CONFIG(**{**_AS_IN_OLDER_FILES, **saved["config"]})))
        specs = loaded._actor_spec, loaded._action_spec
        probe = probe_if_usable(content["probe"], *specs) if "probe" in content else None
        trace = None if probe is None else probe.trace
    if total_timesteps is not None and total_timesteps < saved["steps"]:
        raise ValueError(
            f"total_timesteps is the length of the whole run, which is at step "
            f"{saved['steps']} already; got {total_timesteps}."
        )
    if ent_coef is not None and kind.ALGORITHM.HAS_REPLAY:
        raise ValueError(f"ent_coef can change only in a run of PPO, and this is {kind.__name__}.")
    if env_id is None and env_fn is None:
        record = loaded._env_record
        env_fn = making.factory_for(record and with_arguments(record, saved.get("env_kwargs", {})))
    else:
        env_fn = making.env_factory(env_id, env_fn)
    made = [first := env_fn()]  # the trainer's first, since `env_fn` may have only one to give
    if not _is_the_same_environment(first, loaded, saved, allow_other_env):
        trace = None
    if is_batched(first):
        config |= {"num_envs": 1, "vectorize": "serial"}
    changes = {
        "total_timesteps": total_timesteps,
        "learning_rate": learning_rate,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "num_envs": num_envs,
        "compile": compile,
        "ent_coef": ent_coef,
    }
    config |= {name: value for name, value in changes.items() if value is not None}
    if agent is not None:  # so far a copy has stood in, so that a refusal changes nothing
        kind.ALGORITHM.CONFIG(**config)
        record, loaded = loaded._env_record, _loaded_agent(content, agent)
        loaded._env_record = record
    same_file = out is not None and files.resolved(out) == files.resolved(path)
    count_limit = config.pop("obs_count_limit")  # which was applied at the start of the run
    trainer = kind(
        env_fn=lambda: made.pop() if made else env_fn(),
        eval_env_fn=eval_env_fn,
        agent=loaded,
        callbacks=callbacks,
        device=device,
        out=out,
        overwrite=overwrite or same_file,
        log_dir=log_dir,
        progress=progress,
        distributed=distributed,
        **config,
    )
    trainer.config = dataclasses.replace(trainer.config, obs_count_limit=count_limit)
    state = trainer._state
    state.env_kwargs.update(texts_to_keep(making.given_arguments(env_fn), state.envs.record))
    trainer._was_resumed = True
    with files.blaming(path):
        reasons = list(state.restore(content, trace))
    if same_file and trainer._out is not None:
        trainer._out.claim(content["fingerprint"], trainer.steps)
        trainer._out.overwrite = overwrite
    if learning_rate is not None:
        trainer._algorithm.learning_rate.fill_(trainer.config.learning_rate)
    for reason in reasons:
        warnings.warn(f"The resumed run is not exact. {reason}", stacklevel=2)
    if saved["log_dir"] and log_dir is None:
        warnings.warn(
            "The run had a log, and now logs nowhere. To go on logging, give log_dir= or "
            "--log-dir.",
            stacklevel=2,
        )
    return trainer


def _loaded_agent(content: dict[str, Any], given: nn.Module | None) -> Agent:
    if given is None:
        return agent_in(content)
    agent: Agent = uncompiled(given)
    restore_agent(agent, content)
    fix_weights(agent, content["agent"]["description"]["fixed"])
    return agent


def _is_the_same_environment(
    env: Any, agent: Agent, saved: dict[str, Any], allow_other: bool
) -> bool:
    making.require_raw(env)
    found = record_of(env)
    if saved["environment"] is not None and is_same(saved["environment"], found):
        agent._env_record = found
    if (complaint := difference(agent._env_record, found)) and not allow_other:
        if not is_batched(env):  # the user may still need a simulator
            env.close()
        raise ValueError(
            f"{complaint} Give the original with env_fn= or --env-fn, or accept the change with "
            "allow_other_env=True or --allow-other-env."
        )
    return complaint is None
