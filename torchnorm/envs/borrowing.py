"""Lets a tool play in a user's environment, and leaves its statistics and generators alone."""

import contextlib
import copy
import types
from collections.abc import Iterator
from typing import Any

from torchnorm.envs.stack import core_of, has_workers, is_a, layers, workers_have
from torchnorm.generators import generator_access

_SEEDING = "_np_random", "_np_random_seed", "_seeds"
# What our wrappers, gymnasium's and SB3's keep of the running episodes.
_RETURNS = "_returns", "_stepping", "discounted_reward", "accumulated_reward", "returns"


@contextlib.contextmanager
def borrowed(env: object) -> Iterator[None]:
    """Inside, no wrapper learns and rewards are raw. Afterwards the generators are as before."""
    with contextlib.ExitStack() as undo:
        for layer in [*layers(env), core_of(env)]:
            if hasattr(layer, "__dict__"):
                _keep_generators(layer, undo)
        for layer in layers(env):
            _pause(layer, undo)
        yield


def _keep_generators(layer: Any, undo: contextlib.ExitStack) -> None:
    """A reset with a seed may make a new generator, or seed the old one."""
    own = vars(layer)
    for name, value in own.items():
        if access := generator_access(value):
            undo.callback(access.set, access.get())
            undo.callback(own.__setitem__, name, value)
    for name in _SEEDING if is_a(layer, "Env", "VectorEnv", "VecEnv") else ():
        _put_back_later(own, name, undo)
    if has_workers(layer) and workers_have(layer, "np_random"):
        undo.callback(_set_in_workers, layer, list(layer.get_attr("np_random")))


def _set_in_workers(batch: Any, generators: list[object]) -> None:
    with contextlib.suppress(Exception):  # a worker may have died, of an error that says more
        if is_a(batch, "AsyncVectorEnv"):
            return batch.set_attr("np_random", generators)
        for i, generator in enumerate(generators):
            batch.set_attr("np_random", generator, i)


def _put_back_later(own: dict[str, object], name: str, undo: contextlib.ExitStack) -> None:
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)


def _pause(layer: Any, undo: contextlib.ExitStack) -> None:
    if workers_have(layer, "obs_rms") or workers_have(layer, "return_rms"):
        raise ValueError(
            f"The workers of this {type(layer).__name__} normalize, and cannot be kept from "
            "learning. Give a single environment, or wrap the batch and not its workers."
        )
    if not is_a(layer, "NormalizeObservation", "NormalizeReward", "VecNormalize"):
        return
    own = vars(layer)
    stand_ins = {name: copy.deepcopy(own[name]) for name in _RETURNS if name in own}
    if is_a(layer, "VecNormalize"):
        stand_ins |= {"training": False, "norm_reward": False}
    elif "obs_rms" in own:  # gymnasium's, which before 1.0 has no switch
        stand_ins["obs_rms"] = _unchanging(own["obs_rms"].mean, own["obs_rms"].var)
    elif "return_rms" in own:
        stand_ins["return_rms"] = _unchanging(0.0, 1 - layer.epsilon)
    else:
        stand_ins["_update_running_mean"] = False
        stand_ins["_collect_only"] = own.get("_collect_only") or "_reward_norm" in own
    for name, value in stand_ins.items():
        _put_back_later(own, name, undo)
        own[name] = value


def _unchanging(mean: object, var: object) -> object:
    return types.SimpleNamespace(mean=mean, var=var, update=lambda batch: None)
