"""Makes and opens environments: from an id, a function, or the record in a file."""

import contextlib
import copy
import functools
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchnorm.envs.borrowing import borrowed
from torchnorm.envs.record import OPAQUE, Record, difference, record_of, record_text
from torchnorm.envs.simulators import require_known
from torchnorm.envs.stack import is_a, is_from, normalized_by
from torchnorm.generators import own_randomness

MakeEnv = Callable[[], Any]


def make_registered(env_id: str, **kwargs: Any) -> Any:
    import gymnasium as gym

    try:
        return gym.make(env_id, **kwargs)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"Cannot make the environment {env_id!r}: {error}") from error


def env_factory(
    env_id: str | None, env_fn: MakeEnv | None, env_kwargs: Mapping[str, object] | None = None
) -> MakeEnv:
    if isinstance(env_id, str) and env_fn is None:
        return functools.partial(make_registered, env_id, **(env_kwargs or {}))
    if env_id is None and callable(env_fn) and not env_kwargs:
        return env_fn
    raise TypeError(
        "Give either an environment id (--env-id), or a function that makes a new environment "
        "(env_fn= or --env-fn). Only an id takes env_kwargs=."
    )


def factory_for(record: Record | None, argument: str = "env_fn") -> MakeEnv:
    """Rebuilds a file's environment. Only registered ids count: `module:Env-v0` would import.

    A refusal advises the caller's `argument`.
    """
    import gymnasium as gym

    advice = f"Name it with {argument}= or --env-fn, or with --env-id and --env-kwargs."
    if record is None:
        raise ValueError(
            "The file does not say which environment it is for. Name it by its id (--env-id), "
            f"or with {argument}= or --env-fn."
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
    if "env_cfg_entry_point" in gym.registry[env_id].kwargs:  # as Isaac Lab registers its tasks
        raise ValueError(f"The file's task {env_id!r} cannot be built without its config. {advice}")
    return functools.partial(make_registered, env_id, **kwargs)


def given_arguments(env_fn: MakeEnv) -> dict[str, object]:
    """Gives the arguments that came with an id, if `env_fn` is made of one."""
    is_of_an_id = isinstance(env_fn, functools.partial) and env_fn.func is make_registered
    return getattr(env_fn, "keywords", {}) if is_of_an_id else {}


def is_env_maker(env: object) -> bool:
    """Whether `env` is an id or a function that makes an environment, and not one itself."""
    return isinstance(env, str | type) or (callable(env) and not hasattr(env, "step"))


@contextlib.contextmanager
def opened(env: Any, record: Record | None = None) -> Iterator[object]:
    """Yields `env`. An id or a function is first made into one, which is closed afterwards.

    None stands for the environment of `record`, and is refused if that cannot be made as it was.
    Playing in it changes no wrapper's statistics and no random generator.
    """
    with own_randomness(), contextlib.ExitStack() as cleanup:
        made = env
        if env is None or is_env_maker(env):
            make = env_factory(env, None) if isinstance(env, str) else env
            made = (make or factory_for(record, "env"))()
            if hasattr(made, "close"):
                cleanup.callback(made.close)
        require_known(made := _playable(made))
        if env is None and (complaint := difference(record, record_of(made))):
            raise ValueError(f"{complaint} Give the original with env= or --env-fn.")
        cleanup.enter_context(borrowed(made))
        yield made


def _playable(env: object) -> Any:
    if not is_a(env, "VecEnv") or not is_from(env, "stable_baselines3"):
        return env
    from torchnorm.envs.sb3 import FirstOfVecEnv

    return FirstOfVecEnv(env)


@contextlib.contextmanager
def new_or_same_env(recipe: MakeEnv | str | None, env: object) -> Iterator[object]:
    """Yields a new environment from `recipe`, or `env` if that fails, as with a real robot."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(Exception):
            env = cleanup.enter_context(opened(env if recipe is None else recipe))
        yield env


def vectorized(env: Any, env_fn: MakeEnv, num_envs: int, how: str) -> Any:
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


def _make_in_worker(env_fn: MakeEnv, trainer_pid: int) -> Any:
    """Ctrl-C goes to the whole process group, and workers must outlive the step that is saved."""
    if os.getpid() == trainer_pid:
        return env_fn()
    import gymnasium as gym

    class CopyingLastObservations(gym.Wrapper):
        """The worker resets before it sends one, which would overwrite an array that is reused."""

        def step(self, action: object) -> Any:
            obs, reward, terminated, truncated, info = self.env.step(action)
            obs = copy.deepcopy(obs) if terminated or truncated else obs
            return obs, reward, terminated, truncated, info

    if hasattr(os, "setpgrp"):
        os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return CopyingLastObservations(env_fn())


def require_raw(env: object) -> None:
    require_known(env)
    for what in ("observations", "rewards"):
        if wrapper := normalized_by(env, what):
            raise ValueError(
                f"The environment already normalizes its {what} ({wrapper}), and the agent does "
                "that itself. Remove the wrapper."
            )
