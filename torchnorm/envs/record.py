"""Records, as plain data, which environment an agent was trained on.

An argument's text may be a key or a private path, so a record has only a short checksum of it.
"""

import ast
import dataclasses
import enum
import hashlib
import inspect
import os
import pprint
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchnorm.envs.simulators import simulator_of
from torchnorm.envs.stack import is_a, is_from, layers

Record = dict[str, Any]

WITHOUT_EFFECT = (
    "PassiveEnvChecker",
    "OrderEnforcing",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "HumanRendering",
    "RenderCollection",
    "Monitor",
)
_OF_A_BATCH = ("num_envs", "device", "seed", "render_mode", "vectorization_mode", "record_metrics")
MAX_TEXT, MAX_DEPTH = 1 << 20, 12  # past these, an argument is recorded by its hash or its type
OPAQUE = "<opaque "
_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(:?)"""  # as `repr` writes text, or a key
_SECRET = re.compile("key|token|password|secret", re.IGNORECASE)


def has_effect(layer: object) -> bool:
    """False for the wrappers that only check or watch."""
    return not is_a(layer, *WITHOUT_EFFECT)


def record_of(env: object) -> Record:
    """Gives an environment's record. A batch has that of its first, as far as that is known."""
    return without_texts(_record_with_texts(env))


def without_texts(record: Record) -> Record:
    """Replaces each text among the arguments. Older files have them, and so has a run's own."""
    wrappers = [_quoted_as_checksums(call) for call in record["wrappers"]]
    return {**record, "kwargs": _as_checksums(record["kwargs"]), "wrappers": wrappers}


def _as_checksums(value: Any) -> Any:
    if type(value) is dict:
        return {key: _as_checksums(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_checksums, value))
    if type(value) is not str:
        return value
    if value.startswith(OPAQUE) and not value.startswith(f"{OPAQUE}path "):
        return _quoted_as_checksums(value)  # a dataclass has its fields there
    return f"{OPAQUE}text {hashlib.sha256(ascii(value).encode()).hexdigest()[:4]}>"


def _quoted_as_checksums(text: str) -> str:
    def replaced(match: re.Match[str]) -> str:
        return match[0] if match[2] else repr(_as_checksums(ast.literal_eval(match[1])))

    return re.sub(_QUOTED, replaced, text)


def texts_to_keep(arguments: Mapping[str, object], record: Record) -> dict[str, object]:
    """Gives the arguments whose text `record` lacks, for a run's own file, but no secrets."""

    def kept(name: str, value: Any) -> object:
        if _SECRET.search(name) or (type(value) is str and value.startswith(OPAQUE)):
            return _as_checksums(value)
        if type(value) is dict:
            return {key: kept(key, item) for key, item in value.items()}
        return type(value)(kept("", x) for x in value) if type(value) in (list, tuple) else value

    found = {name: kept(name, _storable(value)) for name, value in arguments.items()}
    recorded = record["kwargs"]
    return {k: v for k, v in found.items() if k in recorded and repr(v) != repr(recorded[k])}


def with_arguments(record: Record, arguments: Mapping[str, object]) -> Record:
    """Puts the texts back that a run's own file has kept."""
    return {**record, "kwargs": {k: arguments.get(k, v) for k, v in record["kwargs"].items()}}


def _record_with_texts(env: Any) -> Record:
    if is_a(env, "FirstOfVecEnv") and env.record is not None:
        return dict(env.record)
    if (simulator := simulator_of(env)) is None:
        return _single_record(env)
    stack, core = layers(env), simulator.core
    outside = stack[: stack.index(core)] if core in stack else []
    wrappers = [_call_text(layer, _OF_A_BATCH) for layer in reversed(outside) if has_effect(layer)]
    with simulator.member() as one:
        record = _batch_record(core) if one is None else _single_record(one)
    return {**record, "wrappers": record["wrappers"] + wrappers}


def record_of_spec(spec: Any) -> Record:
    """For a registered environment without further wrappers."""
    given = _unregistered_arguments(spec)
    record = {
        "id": spec.id,
        "class": spec.name,
        "kwargs": {
            name: _storable(value) for name, value in given.items() if name != "render_mode"
        },
        "max_episode_steps": spec.max_episode_steps,
        "wrappers": [],
    }
    return without_texts(record)


def _batch_record(core: object) -> Record:
    """Without a simulator's configuration object, which holds its size, seed and folders."""
    spec: Any = getattr(core, "spec", None)
    is_registered = is_a(spec, "EnvSpec") and is_from(spec, "gymnasium")
    given = _unregistered_arguments(spec) if is_registered else _arguments(core)
    kwargs = {
        name: _storable(value)
        for name, value in given.items()
        if name not in _OF_A_BATCH and not dataclasses.is_dataclass(value)
    }
    limit = kwargs.pop("max_episode_steps", getattr(spec, "max_episode_steps", None))
    return {
        "id": spec.id if is_registered else None,
        "class": type(core).__name__,
        "kwargs": kwargs,
        "max_episode_steps": limit,
        "wrappers": [],
    }


def _unregistered_arguments(spec: Any) -> dict[str, object]:
    import gymnasium as gym

    registered = getattr(gym.registry.get(spec.id), "kwargs", {})
    return {
        name: value
        for name, value in spec.kwargs.items()
        if name not in registered or _storable(value) != _storable(registered[name])
    }


def _call_text(layer: object, without: tuple[str, ...] = ()) -> str:
    given = {name: value for name, value in _arguments(layer).items() if name not in without}
    arguments = ", ".join(f"{name}={_storable(value)!r}" for name, value in given.items())
    return f"{type(layer).__name__}({arguments})"


def _single_record(env: Any) -> Record:
    spec = env.unwrapped.spec
    given = _unregistered_arguments(spec) if spec else _arguments(env.unwrapped)
    kwargs = {name: _storable(value) for name, value in given.items() if name != "render_mode"}
    wrappers: list[str] = []
    limits = []
    for layer in reversed(layers(env)):
        if is_a(layer, "TimeLimit") and wrappers:  # outside a frame skip, it counts other steps
            wrappers.append(f"TimeLimit({int(layer._max_episode_steps)})")
        elif is_a(layer, "TimeLimit"):
            limits.append(int(layer._max_episode_steps))
        elif is_a(layer, "Wrapper") and has_effect(layer):
            wrappers.append(_call_text(layer))
    return {
        "id": spec.id if spec else None,
        "class": type(env.unwrapped).__name__,
        "kwargs": kwargs,
        "max_episode_steps": min(limits, default=None),
        "wrappers": wrappers,
    }


def record_text(record: Record) -> str:
    record = without_texts(record)
    details = [f"{name}={value!r}" for name, value in record["kwargs"].items()]
    if record["max_episode_steps"]:
        details.append(f"max_episode_steps={record['max_episode_steps']}")
    wrappers = f" in {', '.join(record['wrappers'])}" if record["wrappers"] else ""
    return f"{record['id'] or record['class']}({', '.join(details)}){wrappers}"


def is_same(one: Record, other: Record) -> bool:
    """Compares text, so that NaN equals NaN. With an id the class may differ, as a batch's does."""

    def text(record: Record) -> str:
        return pprint.pformat({**without_texts(record), "class": record["id"] or record["class"]})

    return one == other or text(one) == text(other)


def difference(saved: Record | None, found: Record) -> str | None:
    if saved is None or is_same(saved, found):
        return None
    return f"The agent was trained on {record_text(saved)}, but this is {record_text(found)}."


def _arguments(layer: object) -> dict[str, object]:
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


def _storable(value: Any, depth: int = 0) -> Any:
    """`value` in built-in types. Anything else becomes a placeholder that starts with `OPAQUE`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > MAX_DEPTH:  # it may contain itself
        return f"{OPAQUE}{type(value).__name__}>"
    if type(value) in (list, tuple):
        return _bounded(type(value)(_storable(item, depth + 1) for item in value))
    if type(value) is dict and all(type(key) is str for key in value):
        return _bounded({key: _storable(item, depth + 1) for key, item in value.items()})
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{OPAQUE}array {hashlib.sha256(value.tobytes()).hexdigest()[:8]}>"
    if isinstance(value, enum.Enum):
        return f"{OPAQUE}{type(value).__name__}.{value.name}>"
    if isinstance(value, os.PathLike):
        return f"{OPAQUE}path {os.fspath(value)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: _storable(getattr(value, name, None), depth + 1) for name in names}
        return f"{OPAQUE}{type(value).__name__} {fields}>"
    return f"{OPAQUE}{type(value).__name__}>"


def _bounded(container: object) -> Any:
    """A file's metadata has a limit, which an argument such as a price history could pass."""
    if len(text := repr(container)) <= MAX_TEXT:
        return container
    return f"{OPAQUE}{type(container).__name__} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
