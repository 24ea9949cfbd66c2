"""Makes environments: from an id, a function, or the record in a file."""

import functools
from collections.abc import Callable
from typing import Any

from torchnorm.envs.record import OPAQUE, Record, record_text
from torchnorm.envs.stack import is_a, normalized_by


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
    kwargs = {**record["kwargs"], "max_episode_steps": record["max_episode_steps"]}
    kwargs.pop("render_mode", None)
    return lambda: make_registered(env_id, **kwargs)


def require_raw(env: Any) -> None:
    if is_a(env, "VectorEnv", "VecEnv") or not is_a(env, "Env"):
        raise TypeError(f"Expected one gymnasium.Env, got {type(env).__name__}.")
    for what in ("observations", "rewards"):
        if wrapper := normalized_by(env, what):
            raise ValueError(
                f"The environment already normalizes its {what} ({wrapper}), and the agent does "
                "that itself. Remove the wrapper."
            )
