"""Looks through a stack of environment wrappers, which it recognizes by their class names."""

import contextlib
from typing import Any

_NORMALIZING = {
    "observations": ({"NormalizeObservation", "VecNormalize"}, "obs_rms"),
    "rewards": ({"NormalizeReward", "VecNormalize"}, "return_rms"),
}


def layers(env: object) -> list[Any]:
    """Outermost first, down into the sub-environments that live in this process."""
    own = vars(env)  # old wrappers forward unknown attributes, so getattr would skip layers
    names = ("env", "_env") if is_a(env, "VectorEnv") else ("env", "venv")  # ManiSkill's is _env
    inner = [own[name] for name in names if name in own]
    if isinstance(own.get("envs"), list | tuple) and own["envs"]:
        inner = own["envs"]
    return [env, *(layer for child in inner if _is_env(child) for layer in layers(child))]


def _is_env(candidate: object) -> bool:
    spaces = ("observation_space", "single_observation_space")
    return hasattr(candidate, "__dict__") and any(hasattr(candidate, name) for name in spaces)


def core_of(env: object) -> Any:
    """The environment inside all wrappers."""
    while is_a(env, "VecEnvWrapper"):  # SuperSuit's recurses without end on a missing attribute
        env = vars(env)["venv"]
    core = getattr(env, "unwrapped", None)  # which a wrapper lacks if its simulator does
    return core if core is not None else layers(env)[-1] if hasattr(env, "__dict__") else env


def attribute(env: object, name: str) -> Any:
    """The attribute `name` of the outermost layer that has one, or None."""
    holders = (layer for layer in [*layers(env), core_of(env)] if has_own(layer, name))
    return next((getattr(layer, name) for layer in holders), None)


def has_attribute(env: Any, name: str) -> bool:
    """`hasattr`, without the warning that gymnasium 0.29's wrappers give when they pass it on."""
    while _forwards_attributes(env) and not has_own(env, name):
        env = env.env
    return hasattr(env, name)


def _forwards_attributes(env: object) -> bool:
    forward = getattr(type(env), "__getattr__", None)
    return str(getattr(forward, "__module__", "")).startswith("gymnasium.")


def is_a(layer: object, *class_names: str) -> bool:
    return any(cls.__name__ in class_names for cls in type(layer).__mro__)


def is_from(layer: object, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(layer).__mro__)


def has_workers(layer: object) -> bool:
    return is_a(layer, "AsyncVectorEnv", "SubprocVecEnv")


def workers_have(layer: Any, name: str) -> bool:
    """Tells whether `layer` has environments in other processes, with the attribute `name`."""
    if not has_workers(layer):
        return False
    if is_a(layer, "SubprocVecEnv"):
        return hasattr(type(layer), "has_attr") and bool(layer.has_attr(name))
    import gymnasium as gym

    if hasattr(gym.Env, "has_wrapper_attr"):
        return any(layer.call("has_wrapper_attr", name))
    # gymnasium 0.29 cannot ask, and a worker dies of a missing attribute. So look at a new one.
    with contextlib.closing(layer.env_fns[0]()) as env:
        return any(has_own(inner, name) for inner in layers(env))


def has_own(layer: object, name: str) -> bool:
    """Whether this very layer has the attribute. Old wrappers forward those that they lack."""
    return name in vars(layer) or hasattr(type(layer), name)


def normalizing_layers(env: object, what: str) -> list[Any]:
    """Gives the wrappers, ours or another library's, that normalize `what`."""
    class_names, statistics = _NORMALIZING[what]
    return [
        layer
        for layer in layers(env)
        if (is_a(layer, *class_names) and not vars(layer).get("_collect_only"))
        or workers_have(layer, statistics)
    ]


def normalized_by(env: object, what: str) -> str | None:
    """Names the outermost of those."""
    for layer in normalizing_layers(env, what):
        name = type(layer).__name__
        return f"a wrapper inside the {name} workers" if has_workers(layer) else name
    return None
