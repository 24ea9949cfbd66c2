"""`as_policy`, which makes a `Policy` of anything that acts."""

import dataclasses
from typing import Protocol

from torch import nn

from torchnorm import options
from torchnorm._compat.torch_internals import uncompiled
from torchnorm.agents.base import Agent
from torchnorm.agents.recurrent import RecurrentAgent
from torchnorm.agents.stepping import Stepping
from torchnorm.envs.simulators import require_known, spaces_of
from torchnorm.envs.stack import is_a, normalizing_layers
from torchnorm.importers.sb3.live import LivePolicy
from torchnorm.info.policy_info import PolicyInfo, carried_by
from torchnorm.info.step_model import step_model_of
from torchnorm.policy.base import Policy
from torchnorm.policy.kinds import (
    AbsentPolicy,
    AgentPolicy,
    FunctionPolicy,
    ModulePolicy,
    RecurrentAgentPolicy,
    SB3Policy,
    SteppingPolicy,
)
from torchnorm.policy.onnx_policy import OnnxPolicy
from torchnorm.policy.users_code import Act
from torchnorm.spaces import Spec


class SB3Model(Protocol):
    """A live model of Stable-Baselines3, which need not be installed to name it."""

    num_timesteps: int

    def get_vec_normalize_env(self) -> object: ...


def is_sb3_model(thing: object) -> bool:
    return is_a(thing, "BaseAlgorithm")


def info_of(module: object) -> PolicyInfo:
    """Gives what a live module knows about itself."""
    if isinstance(module, Agent):
        spaces = module._actor_spec, module._action_spec
        return PolicyInfo(*spaces, module.names, module._env_record, None, module.step_model)
    if not isinstance(module, nn.Module):
        return PolicyInfo()
    carried = carried_by(module)
    return dataclasses.replace(carried, step_model=step_model_of(module) or carried.step_model)


def is_behind_its_wrapper(module: object, env: object) -> bool:
    """Tells whether `env` normalizes, and only by wrappers that hold the module's normalizer."""
    own = [*module.modules()] if isinstance(module, nn.Module) else []
    applied = [vars(layer).get("_obs_norm") for layer in normalizing_layers(env, "observations")]
    return bool(applied) and all(norm in own for norm in applied)


def as_policy(
    thing: object,
    part: Act | None = None,
    *,
    env: object = None,
    info: PolicyInfo | None = None,
    deterministic: bool = True,
    uses_masks: bool = False,
) -> Policy:
    """Makes a policy of an agent, a module or its method, an export, an SB3 model or a function.

    Args:
        thing: One of those. With `info` it may be None, as for a file without a module.
        part: What acts, if that is not the module's `forward`.
        env: Gives the spaces, if neither the thing nor `info` knows them.
        info: What a file knows about it. By default what it knows itself.
        deterministic: If false, it samples its actions.
        uses_masks: Whether a maskable SB3 model gets the action masks of `env`.
    """
    options.require_callable_part(part)
    if env is not None:
        require_known(env)
    thing = LivePolicy(thing) if is_sb3_model(thing) else uncompiled(thing)
    if part is None and isinstance(owner := getattr(thing, "__self__", None), nn.Module):
        thing, part = owner, thing
    is_absent = thing is None and info is not None
    if info is None:
        is_wrapped = env is not None and is_behind_its_wrapper(thing, env)
        info = dataclasses.replace(info_of(thing), is_behind_wrapper=is_wrapped)
    if is_absent and part is None:
        return AbsentPolicy(None, info)
    is_whole = is_its_usual_action(thing, part)
    if isinstance(thing, Agent):
        info = info.with_spaces(_as_the_env_gives(thing._actor_spec, env), thing._action_spec)
        if is_whole:
            kind = RecurrentAgentPolicy if isinstance(thing, RecurrentAgent) else AgentPolicy
            return kind(thing, thing, info, deterministic)
    info = info if info.has_spaces else info.with_spaces(*spaces_of(env))
    if is_whole and isinstance(thing, OnnxPolicy):
        return SteppingPolicy(thing, thing, info, deterministic)
    if part is None and isinstance(thing, LivePolicy):
        return SB3Policy(thing, info, deterministic, env if uses_masks else None)
    if isinstance(thing, nn.Module):
        return _module_policy(
            thing, options.with_forward(thing) if part is None else part, info, deterministic
        )
    if is_absent and part is not None:
        return _module_policy(None, part, info, deterministic)
    if callable(thing) and part is None:
        return FunctionPolicy(thing, info, deterministic, env)
    raise TypeError(
        f"Expected an agent, a module, or a function without policy=; got {type(thing).__name__}."
    )


def is_its_usual_action(policy: object, part: Act | None) -> bool:
    """Tells whether `part` is only another name for how an agent or an ONNX policy acts."""
    names = ("act", "step", "forward") if isinstance(policy, Stepping) else ("act",)
    is_itself = part is policy and isinstance(policy, Stepping)
    return part is None or is_itself or any(part == getattr(policy, name, None) for name in names)


def _as_the_env_gives(spec: Spec, env: object) -> Spec:
    """An agent with one group also plays where that group is the whole observation."""
    is_bare = env is not None and len(spec.entries) == 1 and not spaces_of(env)[0].is_nested
    return spec.entries[0][1] if is_bare else spec


def _module_policy(
    module: nn.Module | None, function: Act, info: PolicyInfo, deterministic: bool
) -> Policy:
    if info.action_spec.is_nested:
        raise TypeError(f"A module's action is one tensor, but the space is {info.action_spec}.")
    return ModulePolicy(module, function, info, deterministic)
