"""Recognizes batched environments, and knows how each kind restarts its episodes."""

import enum
from typing import Any

import torch
from torch import Tensor

from torchnorm.envs.stack import has_own, is_a, is_from, layers
from torchnorm.spaces import Spec, to_spec

FINAL_OBS_KEYS = ("final_obs", "final_observation")


class Autoreset(enum.Enum):
    """With the values of gymnasium's `AutoresetMode`."""

    NEXT_STEP = "NextStep"  # the step after an episode's last one only resets: a filler step
    SAME_STEP = "SameStep"  # the last step gives the next episode's first observation
    DISABLED = "Disabled"


def core_of(env: Any) -> Any:
    """The environment inside all wrappers."""
    core = getattr(env, "unwrapped", None)  # which a wrapper lacks if its simulator does
    return layers(env)[-1] if core is None else core


def _has(env: Any, name: str) -> bool:
    """`hasattr`, without the warning that gymnasium 0.29's wrappers give when they pass it on."""
    while _forwards_attributes(env) and not has_own(env, name):
        env = env.env
    return hasattr(env, name)


def _forwards_attributes(env: Any) -> bool:
    forward = getattr(type(env), "__getattr__", None)
    return str(getattr(forward, "__module__", "")).startswith("gymnasium.")


def is_rsl_rl(env: Any) -> bool:
    return all(_has(env, name) for name in ("get_observations", "num_actions", "num_envs"))


def is_batched(env: Any) -> bool:
    if is_a(env, "VectorEnv") or is_rsl_rl(env):
        return True
    core = core_of(env)
    if is_a(core, "VectorEnv"):
        return True
    if not (hasattr(core, "num_envs") and hasattr(core, "single_observation_space")):
        return False
    shown = getattr(env, "observation_space", None)
    single, batched = core.single_observation_space, getattr(core, "observation_space", None)
    unbatched = env is not core and batched is not None and shown == single != batched
    return not unbatched  # by a wrapper, as ManiSkill has one


def batch_size(env: Any) -> int | None:
    """The number of environments in a batch. None for a single environment."""
    return int(attribute(env, "num_envs")) if is_batched(env) else None


def attribute(env: Any, name: str) -> Any:
    """The attribute `name` of the outermost layer that has one, or None."""
    holders = (layer for layer in [*layers(env), core_of(env)] if has_own(layer, name))
    return next((getattr(layer, name) for layer in holders), None)


def autoreset_of(env: Any) -> Autoreset:
    core = core_of(env)
    if is_rsl_rl(env):
        return Autoreset.SAME_STEP
    # ManiSkill's vector wrapper and mjlab have this switch, and no true metadata.
    switches = attribute(env, "auto_reset"), getattr(getattr(core, "cfg", None), "auto_reset", None)
    if False in switches or (_is_maniskill(core) and not is_a(env, "VectorEnv")):
        return Autoreset.DISABLED
    # The attribute comes first: gymnasium writes the metadata into a dict that instances share.
    stated = getattr(core, "autoreset_mode", None)
    stated = stated or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if stated is not None:
        return Autoreset(getattr(stated, "value", stated))
    if is_a(core, "VectorEnv") and (is_from(core, "envpool") or not _is_old_gymnasium()):
        return Autoreset.NEXT_STEP
    return Autoreset.SAME_STEP


def _is_old_gymnasium() -> bool:
    import gymnasium

    return gymnasium.__version__.startswith("0.")


def _is_maniskill(core: Any) -> bool:
    return is_from(core, "mani_skill") or hasattr(core, "reconfiguration_freq")


def require_known(env: Any) -> None:
    """Refuse what is neither one gymnasium environment nor a batch that can be stepped."""
    name, core = type(env).__name__, core_of(env)
    if _has(env, "step_async") and _has(env, "env_method"):
        raise TypeError(
            f"{name} is SB3's kind of batch. Pass a gymnasium environment or gym.make_vec(...), "
            "or stay in SB3 with torchnorm.adapters.sb3."
        )
    if not is_batched(env):
        if not is_a(env, "Env") or _looks_batched(env):
            raise TypeError(
                f"{name} is not a kind of environment that torchnorm knows. Pass a gymnasium.Env, "
                "a gymnasium VectorEnv, rsl_rl's VecEnv, or a simulator with num_envs, "
                "single_observation_space and single_action_space."
            )
    elif _is_maniskill(core) and not (is_a(env, "VectorEnv") or is_rsl_rl(env)):
        raise TypeError(
            "A ManiSkill environment never resets itself. Pass ManiSkillVectorEnv(env) instead."
        )
    elif getattr(core, "is_async", False) is True:
        raise TypeError("This envpool is asynchronous. Make it with batch_size equal to num_envs.")
    elif not is_rsl_rl(env) and attribute(env, "single_action_space") is None:
        raise TypeError(f"{name} is a batch, so it needs a single_action_space.")


def _looks_batched(env: Any) -> bool:
    count = getattr(core_of(env), "num_envs", 1)
    spaces = to_spec(env.observation_space), to_spec(env.action_space)
    sizes = {leaf.shape[:1] for spec in spaces for _, leaf in spec.leaves()}
    return bool(count != 1 and sizes == {(count,)})


def spaces_of(env: Any) -> tuple[Spec, Spec]:
    """The observations and actions of one environment, also in a batch."""
    if is_rsl_rl(env):
        return _spec_of_batch(env.get_observations()), to_spec(int(env.num_actions))
    if not is_batched(env):
        return to_spec(env.observation_space), to_spec(env.action_space)
    observations, actions = (attribute(env, f"single_{n}_space") for n in ("observation", "action"))
    return to_spec(observations), to_spec(actions)


def _spec_of_batch(batch: Any) -> Spec:
    if isinstance(batch, Tensor):
        return Spec("Box", tuple(batch.shape[1:]), str(batch.dtype).removeprefix("torch."))
    if not hasattr(batch, "items"):
        raise TypeError(f"get_observations() must give a TensorDict, not {type(batch).__name__}.")
    return to_spec({key: _spec_of_batch(entry) for key, entry in batch.items()})


def device_of(env: Any) -> torch.device | None:
    device = attribute(env, "device")
    return torch.device(device) if isinstance(device, str | torch.device) else None


def reset_all(env: Any, seed: int) -> Any:
    if is_rsl_rl(env):
        if hasattr(env, "reset"):  # the simulators' wrappers add one
            env.reset()
        return env.get_observations()
    # envpool is seeded when it is made, and warns about a seed here.
    return env.reset(**{} if is_from(core_of(env), "envpool") else {"seed": seed})[0]


def reset_some(env: Any, mask: Any) -> Any:
    """Reset the environments in `mask`, for a batch that does not reset them itself."""
    core = core_of(env)
    if _is_maniskill(core):
        return env.reset(options={"env_idx": mask.nonzero().flatten()})[0]
    if hasattr(getattr(core, "cfg", None), "auto_reset"):
        return env.reset(env_ids=mask.nonzero().flatten())[0]
    return env.reset(options={"reset_mask": mask})[0]


def reset_mask(envs: int, options: dict[str, Any] | None, env_ids: Any) -> Any:
    """Which environments a reset touches, or None for all. Read it first: `reset` removes it."""
    options = options or {}
    indices = options.get("env_idx") if env_ids is None else env_ids
    if indices is None:
        return options.get("reset_mask")
    indices = torch.as_tensor(indices).long()
    return torch.zeros(envs, dtype=torch.bool, device=indices.device).index_fill(0, indices, 1)
