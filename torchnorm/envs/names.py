"""Reads the names of features and actions from a simulator."""

import collections
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchnorm.envs.stack import core_of
from torchnorm.features import Names, checked_names
from torchnorm.spaces import Spec


def names_of(env: object) -> Names | None:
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
        # A term that moves a body by its pose also names the joints that it uses for that.
        if (
            joints is None
            and hasattr(term.cfg, "joint_names")
            and not hasattr(term.cfg, "body_name")
        ):
            in_order = getattr(term.cfg, "preserve_order", False)
            robot = core.scene[term.cfg.asset_name]
            joints = robot.find_joints(term.cfg.joint_names, preserve_order=in_order)[1]
        pairs += [(name, part) for part in _parts(joints, term.action_dim)]
    uses = collections.Counter(part for _, part in pairs)
    return [f"{term}/{part}" if part.isdigit() or uses[part] > 1 else part for term, part in pairs]


def _group_names(core: Any, group: str, actions: list[str]) -> list[str]:
    manager, named = core.observation_manager, []
    groups = getattr(manager, "cfg", {})
    settings = (groups if isinstance(groups, Mapping) else vars(groups)).get(group)
    terms = zip(manager.active_terms[group], manager.group_obs_term_dim[group], strict=True)
    for term, shape in terms:
        is_mjlab = hasattr(manager, "get_term_cfg")
        config = manager.get_term_cfg(group, term) if is_mjlab else getattr(settings, term)
        steps = config.history_length or 1
        parts = _parts(_joints_of(core, config, actions), int(math.prod(shape)) // steps)
        for age in reversed(range(steps)):
            named += [
                (age, f"{term}[-{age}]/{part}" if age else f"{term}/{part}") for part in parts
            ]
    if _is_frame_by_frame(settings):
        named.sort(key=lambda item: -item[0])
    return [name for _, name in named]


def _is_frame_by_frame(group: object) -> bool:
    """Isaac Lab heeds `history_order` only for a history that the group itself asks for."""
    has_history = getattr(group, "history_length", None) and getattr(
        group, "flatten_history_dim", 1
    )
    is_last_dimension = getattr(group, "concatenate_dim", -1) == -1
    return bool(getattr(group, "history_order", "") == "time" and has_history and is_last_dimension)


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


def names_in(env: object, obs_spec: Spec, action_spec: Spec) -> Names | None:
    """The environment's own, unless a wrapper has changed the spaces that they are for."""
    try:
        return checked_names(names_of(env), obs_spec, action_spec)
    except ValueError:
        return None
