"""The names of a policy's features and actions: their form, their meaning, and their changes.

`term[-age]/part` says that features form a term, and how old a frame of its history is. Equal parts
under several terms, and among the actions, are one joint.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchnorm.report import MOST_LISTED, Finding, listing
from torchnorm.spaces import Path, Spec, entry_text, path_text

Names = dict[str, Any]  # "observations": a list, or lists by key; "actions": a list
ACTOR_GROUPS = "policy", "actor"  # what Isaac Lab and mjlab call the entry that an actor sees
LONGEST_NAME = 200


class Feature(NamedTuple):
    """A name in its parts. All are empty for a feature without a name."""

    name: str
    frame: str  # the term with its age, as in `joint_pos[-1]`. Empty for a name without a slash
    term: str
    part: str  # the joint, or the whole of a name without a slash

    @staticmethod
    def parse(name: str) -> "Feature":
        frame, slash, part = name.partition("/")
        return (
            Feature(name, frame, frame.partition("[")[0], part)
            if slash
            else Feature(name, "", "", name)
        )


class Features:
    """The features of an observation's entries as the columns of one table, and the actions."""

    def __init__(self, obs_spec: Spec, names: Names | None) -> None:
        leaves = obs_spec.leaves()
        self._paths, sizes = [path for path, _ in leaves], [leaf.size for _, leaf in leaves]
        self._names = [feature_names(names, path) for path in self._paths]
        self.columns = [
            feature
            for known, size in zip(self._names, sizes, strict=True)
            for feature in (map(Feature.parse, known) if known else [Feature.parse("")] * size)
        ]
        self._entry = np.repeat(np.arange(len(leaves)), sizes)
        self._starts = np.cumsum([0, *sizes])
        self.is_integer = np.repeat([np.dtype(leaf.dtype).kind != "f" for _, leaf in leaves], sizes)
        self.actions: list[str] = (names or {}).get("actions", [])  # empty if they have no names

    def text(self, column: int) -> str:
        """Gives a column as a message has it."""
        entry = self._entry[column]
        path, index = self._paths[entry], column - self._starts[entry]
        text = f"feature {feature_text(index, self._names[entry])}"
        return f"{text} of {path_text(path)}" if path else text

    def listed(self, columns: Sequence[int]) -> str:
        return listing([self.text(c) if i < MOST_LISTED else "" for i, c in enumerate(columns)])

    def action_text(self, index: int) -> str:
        return f"action {feature_text(index, self.actions)}"

    def finding(
        self, cause: str, message: str, columns: Sequence[int], sources: Sequence[int] = ()
    ) -> Finding:
        """Makes a finding whose indices count within an entry, if all lie in one."""
        key: Path = ()
        entries, start = np.unique(self._entry[[*columns, *sources]]), 0
        if len(entries) == 1:
            key, start = self._paths[entries[0]], self._starts[entries[0]]
        features, origins = (tuple(int(c - start) for c in part) for part in (columns, sources))
        return Finding(cause, message, features, key, sources=origins)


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


def _checked(given: object, spec: Spec | None, place: str) -> Any:
    if isinstance(given, Mapping):
        groups = [key for key in given if key in ACTOR_GROUPS]
        if spec is not None and not spec.is_nested and len(groups) == 1:
            return _checked(given[groups[0]], spec, place)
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
