"""Makes environments, and records as plain data which one an agent was trained on."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from torchnorm.stack import is_a, layers, normalized_by

Record = dict[str, Any]

_WITHOUT_EFFECT = (
    "PassiveEnvChecker",
    "OrderEnforcing",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "HumanRendering",
    "RenderCollection",
    "Monitor",
)
_OPAQUE = "<opaque "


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
    if env_id is None or _OPAQUE in repr(record["kwargs"]):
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


def record_of(env: Any) -> Record:
    import gymnasium as gym

    spec = env.unwrapped.spec
    registered = getattr(gym.registry.get(spec.id), "kwargs", {}) if spec else {}
    given = spec.kwargs if spec else _arguments(env.unwrapped)
    kwargs = {
        name: _plain(value)
        for name, value in given.items()
        if name != "render_mode"
        and (name not in registered or _plain(value) != _plain(registered[name]))
    }
    wrappers: list[str] = []
    limits = []
    for layer in reversed(layers(env)):
        if is_a(layer, "TimeLimit") and wrappers:  # outside a frame skip, it counts other steps
            wrappers.append(f"TimeLimit({int(layer._max_episode_steps)})")
        elif is_a(layer, "TimeLimit"):
            limits.append(int(layer._max_episode_steps))
        elif is_a(layer, "Wrapper") and not is_a(layer, *_WITHOUT_EFFECT):
            arguments = ", ".join(f"{k}={_plain(v)!r}" for k, v in _arguments(layer).items())
            wrappers.append(f"{type(layer).__name__}({arguments})")
    return {
        "id": spec.id if spec else None,
        "class": type(env.unwrapped).__name__,
        "kwargs": kwargs,
        "max_episode_steps": min(limits, default=None),
        "wrappers": wrappers,
    }


def record_text(record: Record) -> str:
    details = [f"{name}={value!r}" for name, value in record["kwargs"].items()]
    if record["max_episode_steps"]:
        details.append(f"max_episode_steps={record['max_episode_steps']}")
    wrappers = f" in {', '.join(record['wrappers'])}" if record["wrappers"] else ""
    return f"{record['id'] or record['class']}({', '.join(details)}){wrappers}"


def difference(saved: Record | None, env: Any) -> str | None:
    if saved is None or (found := record_of(env)) == saved:
        return None
    return f"The agent was trained on {record_text(saved)}, but this is {record_text(found)}."


def _arguments(layer: Any) -> dict[str, Any]:
    """Constructor arguments, as far as they were recorded or kept in attributes of their name."""
    own = vars(layer)
    if "_saved_kwargs" in own:
        return {k: v for k, v in sorted(own["_saved_kwargs"].items()) if k != "env"}
    kept = {
        name: own.get(name, own.get(f"_{name}"))
        for name in inspect.signature(type(layer).__init__).parameters
    }
    kinds = int | float | str | list | tuple | np.number | enum.Enum | os.PathLike
    return {k: v for k, v in kept.items() if isinstance(v, kinds) or dataclasses.is_dataclass(v)}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{_OPAQUE}array {hashlib.sha256(value.tobytes()).hexdigest()[:8]}>"
    if isinstance(value, enum.Enum):
        return f"{_OPAQUE}{type(value).__name__}.{value.name}>"
    if isinstance(value, os.PathLike):
        return f"{_OPAQUE}path {os.fspath(value)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: _plain(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
        return f"{_OPAQUE}{type(value).__name__} {fields}>"
    return f"{_OPAQUE}{type(value).__name__}>"
