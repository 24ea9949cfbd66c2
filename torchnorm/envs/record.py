"""Records, as plain data, which environment an agent was trained on."""

import dataclasses
import enum
import hashlib
import inspect
import os
from typing import Any

import numpy as np

from torchnorm.envs.stack import is_a, layers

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
OPAQUE = "<opaque "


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
        return f"{OPAQUE}array {hashlib.sha256(value.tobytes()).hexdigest()[:8]}>"
    if isinstance(value, enum.Enum):
        return f"{OPAQUE}{type(value).__name__}.{value.name}>"
    if isinstance(value, os.PathLike):
        return f"{OPAQUE}path {os.fspath(value)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: _plain(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
        return f"{OPAQUE}{type(value).__name__} {fields}>"
    return f"{OPAQUE}{type(value).__name__}>"
