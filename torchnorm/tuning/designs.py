"""What an agent's spaces, options and names become when its features change."""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch

from torchnorm.agents.base import STOCK, Agent
from torchnorm.agents.encoders import Reading
from torchnorm.features import Names, checked_names
from torchnorm.spaces import Path, Spec, to_spec
from torchnorm.tuning.changes import Change


class Design(NamedTuple):
    obs_spec: Spec
    options: dict[str, object]
    names: Names | None


def changed_design(agent: Agent, changes: dict[Path, Change]) -> Design:
    """Raises unless an agent can be built so, which loading its file will do."""
    spec, old = agent._obs_spec, dict(agent._obs_spec.leaves())
    for path, change in changes.items():
        spec = _with_leaf(spec, path, change.leaf)
    added = [path[0] for path in changes if path not in old]
    dropped = [path[0] for path, change in changes.items() if change.leaf is None]
    options = dict(agent._options)
    for name in "actor_keys", "critic_keys", "normalized_keys":
        if name in options:
            options[name] = (*(key for key in options[name] if key not in dropped), *added)
    if "layout" in options:
        frames = _frames(agent._stacked_frames, old, changes)
        readings = [Reading(**item) for item in options["layout"] if item["key"] not in dropped]
        readings += [Reading(key, normalized=agent.obs_norm is not None) for key in added]
        options["layout"] = [vars(dataclasses.replace(one, frames=frames)) for one in readings]
    build: Any = STOCK[agent._KIND]
    with torch.device("meta"):
        trial = build(spec, agent._action_spec, **options)
    if (trial.obs_norm is None) != (agent.obs_norm is None):
        raise ValueError("This agent has no Box yet, and so no normalizer that could take one.")
    names = checked_names(_names(agent.names, changes), spec, agent._action_spec)
    return Design(spec, trial._options, names)


def _with_leaf(spec: Spec, path: Path, leaf: Spec | None) -> Any:
    if not path:
        return leaf
    entries = dict(spec.entries)
    if spec.kind != "Dict" and (leaf is None or path[0] not in entries):
        raise ValueError(f"Only a Dict can gain or lose an entry, and this is {spec}.")
    entries[path[0]] = _with_leaf(entries.get(path[0], spec), path[1:], leaf)
    kept = {key: entry for key, entry in entries.items() if entry is not None}
    return to_spec(kept if spec.kind == "Dict" else tuple(kept.values()))


def _frames(frames: int, old: dict[Path, Spec], changes: dict[Path, Change]) -> int:
    """How many frames a stack has afterwards. It may grow or shrink at its old end."""
    if frames == 1:
        return 1
    counts = {frames for path in old if path not in changes}
    for path, change in changes.items():
        if change.leaf is not None:
            width = old[path].size // frames if path in old else 0
            counts.add(_frames_in(change.sources, frames, width))
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"The observation is a stack of {frames} frames. Change every frame alike, or add or "
            "drop the oldest frames of all entries."
        )
    return counts.pop()


def _frames_in(sources: list[int | None], frames: int, width: int) -> int:
    """0 if `sources` mix up the frames, which had `width` features each."""
    padded = [None] * len(sources) + list(range(frames * width))
    if width and sources == padded[-len(sources) :] and not len(sources) % width:
        return len(sources) // width
    first = sources[: len(sources) // frames]
    alike = [None if i is None else i + frame * width for frame in range(frames) for i in first]
    return frames if sources == alike else 0


def _names(names: Names | None, changes: dict[Path, Change]) -> Names | None:
    changed: dict[Any, Any] = copy.deepcopy(dict(names or {}))
    for path, change in changes.items():
        *parents, last = "observations", *path
        holder = changed
        for key in parents:
            holder = holder.setdefault(key, {})
        holder.pop(last, None)
        if change.names is not None:
            holder[last] = change.names
    return {role: found for role, found in changed.items() if found} or None
