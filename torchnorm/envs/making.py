"""Makes environments: from an id, a function, or the record in a file."""

import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from torchnorm.envs.protocols import require_known
from torchnorm.envs.record import OPAQUE, Record, record_of, record_text
from torchnorm.envs.stack import normalized_by


def make_registered(env_id: str, **kwargs: Any) -> Any:
    import gymnasium as gym

    try:
        return gym.make(env_id, **kwargs)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"Cannot make the environment {env_id!r}: {error}") from error


def env_factory(
    env_id: str | None, env_fn: Callable[[], Any] | None, env_kwargs: dict[str, Any] | None = None
) -> Callable[[], Any]:
    if isinstance(env_id, str) and env_fn is None:
        return functools.partial(make_registered, env_id, **(env_kwargs or {}))
    if env_id is None and callable(env_fn) and not env_kwargs:
        return env_fn
    raise TypeError(
        "Give either an environment id (--env-id), or a function that makes a new environment "
        "(env_fn= or --env-fn). Only an id takes env_kwargs=."
    )


def factory_for(record: Record | None) -> Callable[[], Any]:
    """Rebuilds a file's environment. Only registered ids count: `module:Env-v0` would import."""
    import gymnasium as gym

    advice = "Name it with env_fn= or --env-fn."
    if record is None:
        raise ValueError(
            "The file does not say which environment it is for. Name it by its id (--env-id), "
            "or with env_fn= or --env-fn."
        )
    env_id = record["id"]
    if env_id is None or OPAQUE in repr(record["kwargs"]):
        raise ValueError(f"The file is for {record_text(record)}, which it cannot make. {advice}")
    if ":" in env_id or env_id not in gym.registry:
        raise ValueError(f"The file's environment {env_id!r} is not registered here. {advice}")
    limit = record["max_episode_steps"]
    if limit is None and gym.registry[env_id].max_episode_steps is not None:
        limit = -1  # gymnasium's word for no limit
    kwargs = {**record["kwargs"], "max_episode_steps": limit}
    kwargs.pop("render_mode", None)
    return lambda: make_registered(env_id, **kwargs)


def vectorized(env: Any, env_fn: Callable[[], Any], num_envs: int, how: str) -> Any:
    """A gymnasium vector environment of `num_envs` like `env`, which `env_fn` made."""
    import gymnasium as gym

    if not hasattr(gym.vector, "AutoresetMode"):
        raise ImportError(f"vectorize={how!r} needs gymnasium 1.1, found {gym.__version__}.")
    if how == "async":
        make = functools.partial(_make_in_worker, env_fn, os.getpid())
        same_step = gym.vector.AutoresetMode.SAME_STEP  # which spends no step on a reset
        return gym.vector.AsyncVectorEnv([make] * num_envs, autoreset_mode=same_step)
    record, spec = record_of(env), env.unwrapped.spec
    if record["wrappers"] or getattr(spec, "vector_entry_point", None) is None:
        raise ValueError(
            f"gymnasium has no batched version of {record_text(record)}. "
            'Use vectorize="async" or "serial", or make the batch in env_fn.'
        )
    kwargs = {**spec.kwargs, "max_episode_steps": record["max_episode_steps"]}
    return gym.make_vec(spec.id, num_envs, "vector_entry_point", **kwargs)


def _make_in_worker(env_fn: Callable[[], Any], trainer_pid: int) -> Any:
    """Ctrl-C goes to the whole process group, and workers must outlive the step that is saved."""
    if os.getpid() != trainer_pid:
        if hasattr(os, "setpgrp"):
            os.setpgrp()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return env_fn()


def require_raw(env: Any) -> None:
    require_known(env)
    for what in ("observations", "rewards"):
        if wrapper := normalized_by(env, what):
            raise ValueError(
                f"The environment already normalizes its {what} ({wrapper}), and the agent does "
                "that itself. Remove the wrapper."
            )
