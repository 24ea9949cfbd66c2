"""`--env-fn` and `--policy`. Only the command line may name code; a file never does."""

import functools
import importlib
import json
import os
import sys
from typing import Any, NamedTuple

from torch import nn

from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv
from torchnorm.envs.record import Record
from torchnorm.policy.users_code import Act


def imported(flag: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise ValueError(f"{flag} takes module:function, got {name!r}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m torchnorm` does
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot find {flag} {name}: {error}.") from error


def named_env(
    env_id: str | None, env_fn: str | None, env_kwargs: str | None, record: Record | None = None
) -> MakeEnv | None:
    """None if no flag was given. Arguments alone change those of a file's `record`."""
    kwargs = {} if env_kwargs is None else _parsed(env_kwargs)
    if env_id is not None and env_fn is not None:
        raise ValueError("Give either --env-id or --env-fn.")
    if env_id is not None:
        return making.env_factory(env_id, None, kwargs)
    if env_fn is not None:
        return functools.partial(imported("--env-fn", env_fn), **kwargs)
    if env_kwargs is None:
        return None
    if record is None or record["wrappers"]:
        raise ValueError("--env-kwargs needs --env-id or --env-fn.")
    limit = kwargs.pop("max_episode_steps", record["max_episode_steps"])
    changed = {"kwargs": record["kwargs"] | kwargs, "max_episode_steps": limit}
    return making.factory_for(record | changed)


def _parsed(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise ValueError(f"""--env-kwargs takes a JSON object, as in '{{"g": 9.8}}'; got {text}""")
    return kwargs


class NamedPolicy(NamedTuple):
    into: nn.Module | None = None
    acting_part: Act | None = None


def named_policy(name: str | None) -> NamedPolicy:
    if name is None:
        return NamedPolicy()
    match imported("--policy", name)():
        case nn.Module() as module:
            return NamedPolicy(module)
        case (nn.Module() as module, part) if callable(part):
            return NamedPolicy(module, part)
        case other:
            raise TypeError(
                f"--policy {name} must return a module, or a module and the part of it that acts; "
                f"got {type(other).__name__}."
            )
