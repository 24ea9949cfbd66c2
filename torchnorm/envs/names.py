"""The names of features and actions: reading them from a simulator, and checking them.

`term/part` says that features form a term. Equal parts under several terms, and among the actions,
are one joint.
"""

import collections
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchnorm.envs.stack import core_of
from torchnorm.spaces import Path, Spec, entry_text

Names = dict[str, Any]  # "observations": a list, or lists by key; "actions": a list
LONGEST_NAME = 200


def names_of(env: Any) -> Names | None:
    """The names of the features and actions of `env`, or None if it does not have any.

    They are read from the managers of mjlab and Isaac Lab, as in `{"observations": {"actor":
    ["joint_pos/FR_hip", ...]}, "actions": ["FR_hip", ...]}`. In a history, the value of one step
    before is `joint_pos[-1]/FR_hip`.
    """
    core = core_of(env)
    if not (hasattr(core, "observation_manager") and hasattr(core, "action_manager")):
        return None
    try:
        manager, actions = core.observation_manager, _action_names(core)
        observations = {
            group: _group_names(core, group, actions)
            for group in manager.active_terms
            if manager.group_obs_concatenate[group] and len(manager.group_obs_dim[group]) == 1
        }
    except (AttributeError, KeyError, TypeError):  # managers of another design
        return None
    return {"observations": observations, "actions": actions}


def _action_names(core: Any) -> list[str]:
    pairs = []
    for name in core.action_manager.active_terms:
        term = core.action_manager.get_term(name)
        joints = getattr(term, "target_names", None)  # mjlab's
        if joints is None and hasattr(term.cfg, "joint_names"):
            in_order = getattr(term.cfg, "preserve_order", False)
            robot = core.scene[term.cfg.asset_name]
            joints = robot.find_joints(term.cfg.joint_names, preserve_order=in_order)[1]
        pairs += [(name, part) for part in _parts(joints, term.action_dim)]
    uses = collections.Counter(part for _, part in pairs)
    return [f"{term}/{part}" if part.isdigit() or uses[part] > 1 else part for term, part in pairs]


def _group_names(core: Any, group: str, actions: list[str]) -> list[str]:
    manager, names = core.observation_manager, []
    terms = zip(manager.active_terms[group], manager.group_obs_term_dim[group], strict=True)
    for term, shape in terms:
        if hasattr(manager, "get_term_cfg"):
            config = manager.get_term_cfg(group, term)
        else:
            groups = manager.cfg if isinstance(manager.cfg, Mapping) else vars(manager.cfg)
            config = getattr(groups[group], term)
        steps = config.history_length or 1
        parts = _parts(_joints_of(core, config, actions), int(math.prod(shape)) // steps)
        for age in reversed(range(steps)):
            names += [f"{term}[-{age}]/{part}" if age else f"{term}/{part}" for part in parts]
    return names


def _joints_of(core: Any, config: Any, actions: list[str]) -> Sequence[str] | None:
    """For the simulators' own terms, which are known to give one value per joint."""
    function = getattr(config.func, "__name__", "")
    if function == "last_action" and not config.params.get("action_name"):
        return actions
    if not function.startswith(("joint_pos", "joint_vel", "joint_effort")):
        return None
    parameter = inspect.signature(config.func).parameters.get("asset_cfg")
    chosen = config.params.get("asset_cfg", getattr(parameter, "default", None))
    if not hasattr(chosen, "joint_ids"):
        return None
    joints, ids = list(core.scene[chosen.name].joint_names), chosen.joint_ids
    return joints[ids] if isinstance(ids, slice) else [joints[i] for i in ids]


def _parts(joints: Sequence[str] | None, size: int) -> list[str]:
    return list(map(str, joints if joints is not None and len(joints) == size else range(size)))


def checked_names(names: object, obs_spec: Spec | None, action_spec: Spec | None) -> Names | None:
    """`names` as plain data, without entries that the spaces lack. A space of None fits any."""
    if names is None:
        return None
    if not isinstance(names, Mapping) or not names or set(names) - {"observations", "actions"}:
        raise ValueError(
            'names must be a dict with "observations", "actions" or both, as in '
            '{"observations": ["angle", "speed"], "actions": ["torque"]}.'
        )
    specs = {"observations": obs_spec, "actions": action_spec}
    return {
        role: _checked(given, specs[role], f"names[{role!r}]")
        for role, given in names.items()
        if given is not None
    }


def _checked(given: Any, spec: Spec | None, place: str) -> Any:
    if isinstance(given, Mapping):
        entries: dict[Any, Spec | None] = dict(spec.entries) if spec else dict.fromkeys(given)
        if given and not given.keys() & entries.keys():
            raise ValueError(f"{place} has the keys {list(given)}, which do not fit {spec}.")
        return {
            key: _checked(item, entries[key], f"{place}[{key!r}]")
            for key, item in given.items()
            if key in entries
        }
    if spec is not None and spec.is_nested:
        if len(spec.entries) > 1:
            raise ValueError(f"{place} must be a dict with a list for each entry of {spec}.")
        return _checked({spec.entries[0][0]: given}, spec, place)
    texts = list(given) if hasattr(given, "__iter__") and not isinstance(given, str | set) else [0]
    if not all(isinstance(text, str) and 0 < len(text) <= LONGEST_NAME for text in texts):
        raise ValueError(f"{place} must be a list of texts, of 1 to {LONGEST_NAME} characters.")
    if spec is not None and len(texts) != spec.size:
        raise ValueError(f"{place} has {len(texts)} names for {spec.size} values.")
    if repeated := [text for text, uses in collections.Counter(texts).items() if uses > 1]:
        raise ValueError(f"{place} has {repeated[0]!r} more than once.")
    return list(map(str, texts))


def names_in(env: Any, obs_spec: Spec, action_spec: Spec) -> Names | None:
    """The environment's own, unless a wrapper has changed the spaces that they are for."""
    try:
        return checked_names(names_of(env), obs_spec, action_spec)
    except ValueError:
        return None


def feature_names(names: Names | None, path: Path) -> list[str] | None:
    found = (names or {}).get("observations")
    for key in path:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, list) else None


def feature_text(index: int, names: Sequence[str] | None) -> str:
    """How a message gives a feature."""
    return f"{index} ({names[index]})" if names else str(index)


def features_text(path: Path, flags: Tensor, names: Sequence[str] | None) -> str:
    """How a warning gives the features of an entry whose flag is true."""
    first, *others = flags.flatten().nonzero().flatten().tolist()
    more = f" and {len(others)} more" if others else ""
    return f"feature {feature_text(first, names)}{more} of {entry_text(path)}"


def name_pairs(
    old: Names | None, new: Names | None, obs_spec: Spec
) -> dict[Path | None, tuple[list[str], list[str]]]:
    """The lists that both have, by an entry's path, and by None for the actions."""
    pairs: dict[Path | None, Any] = {
        path: (feature_names(old, path), feature_names(new, path)) for path, _ in obs_spec.leaves()
    }
    pairs[None] = (old or {}).get("actions"), (new or {}).get("actions")
    return {path: pair for path, pair in pairs.items() if all(pair)}


def moved_names(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """The new place of each name that has another one, with its old place."""
    places = {name: i for i, name in enumerate(old)}
    return {i: places[name] for i, name in enumerate(new) if places.get(name, i) != i}


def other_order(old: Names | None, new: Names | None, obs_spec: Spec) -> str | None:
    """A complaint, if the environment's names, `new`, have changed places."""
    for path, (then, now) in name_pairs(old, new, obs_spec).items():
        for place, source in moved_names(then, now).items():
            what = "action" if path is None else entry_text(path)
            return (
                f"The environment has {now[place]!r} at place {place} of its {what}, and the agent "
                f"has it at {source}. Restore the old order, or use torchnorm.remap."
            )
    return None
