"""Reaches into dicts, TensorDicts and tuples by key, and rebuilds them as the same kind."""

import copy
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Mapping
from typing import Any

Path = tuple[Hashable, ...]

# Dynamo in torch 2.4 to 2.7 cannot trace `isinstance(x, tuple | list)`.
_SEQUENCES = (tuple, list)
_DICTS = (dict, UserDict)


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def paths_under(key: Hashable, paths: list[Path]) -> list[Path]:
    """A tuple is a nested key, unless it is itself a key of the outermost dict."""
    found = [path for path in paths if path[:1] == (key,)]
    if found or not isinstance(key, tuple):
        return found
    return [path for path in paths if path[: len(key)] == key]


def pick(container: Any, path: Path, name: str = "observation") -> Any:
    for depth, key in enumerate(path):
        if isinstance(container, _SEQUENCES):
            keys: Any = range(len(container))
        elif isinstance(container, dict) or hasattr(container, "keys"):  # as Dynamo 2.4 needs
            keys = container.keys()
        else:
            raise TypeError(
                f"Expected a dict or tuple that holds {path_text(path)}, "
                f"but {name}{path_text(path[:depth])} is a {type(container).__name__}."
            )
        if key not in keys:
            raise KeyError(
                f"The {name} has no {path_text(path[: depth + 1])}; it has {list(keys)}."
            )
        container = container[key]
    return container


def flatten(content: Any, limit: int = 200_000) -> dict[str, Any]:
    """The values in nested mappings, by dotted key. Bounded, since a file's may contain itself."""
    flat, pending = {}, [("", content)]
    while pending:
        name, value = pending.pop()
        if not isinstance(value, Mapping):
            flat[name[1:]] = value
            continue
        limit -= len(value)
        if limit < 0 or len(name) > 1000:
            raise ValueError("it is past the limit on entries or on their nesting.")
        pending += reversed([(f"{name}.{str(key)[:300]}", item) for key, item in value.items()])
    return flat


def with_entries(container: Any, entries: dict[Any, Any], order: tuple[Hashable, ...]) -> Any:
    """A copy of `container` in which `entries` replace its own. Dicts come in `order`."""
    if isinstance(container, _SEQUENCES):
        items = [entries.get(i, item) for i, item in enumerate(container)]
        kind: Any = type(container)
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if not isinstance(container, dict) and hasattr(container, "batch_size"):  # a TensorDict
        result = container.copy()
        for key, value in entries.items():
            result.set(key, value)
        return result
    ordered = {key: container[key] for key in order if key in container}
    ordered.update(container)
    ordered.update(entries)
    if type(container) is dict or not isinstance(container, _DICTS):
        return ordered
    if type(container) is OrderedDict:  # which compiles
        return OrderedDict(ordered)
    same_kind = copy.copy(container)
    same_kind.clear()
    same_kind.update(ordered)
    return same_kind
