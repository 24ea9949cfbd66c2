"""Reads `remap`'s arguments into one checked change for each entry of the observation."""

import dataclasses
import difflib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from torchnorm.features import feature_text
from torchnorm.spaces import Path, Spec, entry_text, paths_under, to_spec
from torchnorm.tuning.input_layers import Inputs, Leaves

MISSPELT = 0.88  # how alike a new name and a dropped one may be


@dataclasses.dataclass(frozen=True)
class Change:
    sources: list[int | None]
    leaf: Spec | None  # None if the entry is dropped
    names: list[str] | None


def _path_of(key: Hashable, leaves: Leaves) -> Path:
    """An entry's path, which may be that of a new entry."""
    if () in leaves:
        raise ValueError(f"Got the key {key!r}, but the observation is no dict. Leave it out.")
    if len(found := paths_under(key, list(leaves))) > 1:
        raise ValueError(f"{key!r} has entries of its own. Name one of these: {found}.")
    return found[0] if found else (key,)


def read_changes(
    inputs: Inputs, sources: object, key: Hashable, space: object
) -> dict[Path, Change]:
    leaves = inputs.leaves
    by_path = _by_path(sources, key, leaves)
    for path in by_path.keys() & leaves.keys():
        inputs.require_vector(path)
    new_leaves = {} if space is None else dict(to_spec(space).leaves())
    if () in new_leaves and len(by_path) == 1:  # the space of that entry alone
        new_leaves = dict.fromkeys(by_path, new_leaves[()])
    changes = {}
    for path, given in by_path.items():
        try:
            if space is not None and len(given) and path not in new_leaves:
                raise ValueError("space= has no such entry.")
            old, new = leaves.get(path), new_leaves.get(path)
            changes[path] = _change(given, old, new, inputs.names_at(path))
        except ValueError as error:
            raise ValueError(f"Cannot remap {entry_text(path)}: {error}") from None
    return changes


def _by_path(sources: object, key: Hashable, leaves: Leaves) -> dict[Path, list[Any]]:
    if key is not None:
        sources = {key: sources}
    if isinstance(sources, Mapping):
        return {_path_of(key, leaves): _as_list(given) for key, given in sources.items()}
    if len(leaves) > 1:
        raise ValueError(f"Say with key= which entry the sources are for: {list(leaves)}.")
    return {next(iter(leaves)): _as_list(sources)}


def _as_list(given: object) -> list[object]:
    if isinstance(given, str | set | Mapping) or not hasattr(given, "__iter__"):
        raise TypeError(f"sources must be a list of indices, names or None, got {given!r}.")
    return list(given.tolist() if hasattr(given, "tolist") else given)


def _change(
    given: list[object], old: Spec | None, new: Spec | None, names: list[str] | None
) -> Change:
    if old is None and not (given and all(x is None or isinstance(x, str) for x in given)):
        raise ValueError("there is no such entry. To add one, give None for each of its features.")
    for leaf in old, new:
        if leaf is not None and leaf.kind != "Box":
            raise ValueError(f"it is a {leaf.kind}, and only a Box has features to remap.")
    if old is not None and names is None and any(isinstance(item, str) for item in given):
        raise ValueError("its features have no names. Give indices, or set agent.names first.")
    sources = _indices(given, 0 if old is None else old.size, names or [])
    if not sources:
        return Change([], None, None)
    if new is not None and (new.size != len(sources) or len(new.shape) > 2):
        raise ValueError(f"space= gives it the shape {new.shape}, for {len(sources)} features.")
    return Change(sources, new or _leaf_for(sources, old), _new_names(given, sources, names))


def _indices(given: list[Any], size: int, names: list[str]) -> list[int | None]:
    places = {name: i for i, name in enumerate(names)}
    sources: list[int | None] = []
    for item in given:
        if item is None or isinstance(item, str):
            sources.append(None if item is None else places.get(item))
        elif isinstance(item, bool) or not hasattr(item, "__index__"):
            raise ValueError(f"{item!r} is no index, no name and not None.")
        elif not 0 <= item < size:
            raise ValueError(f"the index {item} is out of range, which is 0 to {size - 1}.")
        else:
            sources.append(operator.index(item))
    for source, uses in Counter(sources).items():
        if source is not None and uses > 1:
            raise ValueError(f"feature {feature_text(source, names)} is a source {uses} times.")
    if names:
        _refuse_unknown_names(given, sources, names)
    return sources


def _refuse_unknown_names(given: list[object], sources: list[int | None], names: list[str]) -> None:
    """In a whole list of names, an unknown one is a new feature, unless it looks like a slip."""
    pairs = zip(given, sources, strict=True)
    unknown = [item for item, source in pairs if isinstance(item, str) and source is None]
    dropped = [names[i] for i in sorted(set(range(len(names))) - set(sources))]
    is_new_list = all(isinstance(item, str) for item in given) and len(unknown) < len(given)
    for name, candidates in zip(unknown, _with_like_letters(unknown, dropped), strict=True):
        alike = difflib.get_close_matches(name, candidates, 1, MISSPELT)
        if alike or not is_new_list:
            hint = f"Did you mean {alike[0]!r}?" if alike else f"Its names are like {names[0]!r}."
            raise ValueError(f"it has no feature {name!r}. {hint} For a new one, give None.")


def _with_like_letters(names: list[str], others: list[str]) -> Iterator[list[str]]:
    """Yields for each name the others that pass difflib's `quick_ratio`, but many times faster."""
    letters = set("".join(names))
    counts = {x: np.array([other.count(x) for other in others], np.int16) for x in letters}
    lengths = np.array([*map(len, others)])
    for name in names:
        shared = sum(np.minimum(counts[x], count) for x, count in Counter(name).items())
        yield [others[i] for i in np.flatnonzero(2 * shared >= MISSPELT * (lengths + len(name)))]


def _leaf_for(sources: list[int | None], old: Spec | None) -> Spec:
    if old is None:
        return Spec("Box", (len(sources),))
    if len(old.shape) > 1 and len(sources) != old.size:
        raise ValueError(f"it has the shape {old.shape}. Give its new one with space=.")
    low, high = (bound.ravel().tolist() for bound in old.bounds())
    return dataclasses.replace(
        old,
        shape=old.shape if len(sources) == old.size else (len(sources),),
        low=tuple(-math.inf if i is None else low[i] for i in sources),
        high=tuple(math.inf if i is None else high[i] for i in sources),
    )


def _new_names(
    given: list[Any], sources: list[int | None], names: list[str] | None
) -> list[str] | None:
    if names is None:
        return given if all(isinstance(item, str) for item in given) else None
    taken = set(names)
    spare = (name for i in itertools.count() if (name := f"new/{i}") not in taken)
    pairs = zip(given, sources, strict=True)
    return [(item or next(spare)) if i is None else names[i] for item, i in pairs]
