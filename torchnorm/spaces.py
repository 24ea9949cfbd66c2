"""The structure of an observation: its space as plain data, and reaching into it by key.

A space may be gymnasium's or mjlab's, a TorchRL spec or a shape. None of those is imported.
"""

import copy
import dataclasses
import math
import operator
import urllib.parse
from collections import OrderedDict, UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

Path = tuple[Hashable, ...]

# Dynamo in torch 2.4 to 2.7 cannot trace `isinstance(x, tuple | list)`.
_SEQUENCES = (tuple, list)
_DICTS = (dict, UserDict)


@dataclasses.dataclass(frozen=True)
class Spec:
    """`kind` is a gymnasium space's class name. Bounds are flat, or one value for all elements."""

    kind: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)
    entries: tuple[tuple[Hashable, "Spec"], ...] = ()  # in an order that only the keys decide

    @property
    def is_nested(self) -> bool:
        return self.kind in ("Dict", "Tuple")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def total_size(self) -> int:
        """The values of all its entries together."""
        return sum(leaf.size for _, leaf in self.leaves())

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.broadcast_to(np.array(b, float), self.size) for b in (self.low, self.high))
        return low.reshape(self.shape), high.reshape(self.shape)

    def choices(self) -> list[int]:
        """How many values each element of a discrete space can take."""
        low, high = self.bounds()
        return [int(n) for n in np.ravel(high - low + 1)]

    def leaves(self, path: Path = ()) -> list[tuple[Path, "Spec"]]:
        if not self.is_nested:
            return [(path, self)]
        return [leaf for key, entry in self.entries for leaf in entry.leaves((*path, key))]

    def fits(self, other: "Spec", bounds: bool) -> bool:
        """Whether both have the same entries and shapes. A Box's bounds count only on request."""
        if [path for path, _ in self.leaves()] != [path for path, _ in other.leaves()]:
            return False
        return all(
            (a.kind, a.shape) == (b.kind, b.shape)
            and ((a.kind == "Box" and not bounds) or np.allclose(a.bounds(), b.bounds(), 1e-6, 0))
            for (_, a), (_, b) in zip(self.leaves(), other.leaves(), strict=True)
        )

    def __str__(self) -> str:
        if self.is_nested:
            return f"{self.kind}({', '.join(f'{key!r}: {entry}' for key, entry in self.entries)})"
        if self.kind == "Discrete":
            start = f", start={self.low[0]:g}" if self.low[0] else ""
            return f"Discrete({self.choices()[0]}{start})"
        low, high = (
            f"{b[0]:g}" if len(b) == 1 else np.array2string(np.array(b), threshold=8, precision=3)
            for b in (self.low, self.high)
        )
        return f"{self.kind}({low}, {high}, {self.shape}, {self.dtype})"

    def to_plain(self) -> dict[str, object]:
        entries = tuple((key, entry.to_plain()) for key, entry in self.entries)
        return {**vars(self), "entries": entries}

    @staticmethod
    def from_plain(stored: Mapping[str, Any]) -> "Spec":
        entries = tuple((key, Spec.from_plain(entry)) for key, entry in stored["entries"])
        return Spec(**{**stored, "entries": entries})


def assemble(spec: Spec, leaves: Iterator[object]) -> Any:
    """The structured observation whose entries, in `spec.leaves()` order, are `leaves`."""
    if not spec.is_nested:
        return next(leaves)
    entries = {key: assemble(entry, leaves) for key, entry in spec.entries}
    return entries if spec.kind == "Dict" else tuple(entries.values())


def map_entries(function: Callable[[Any], Any], observation: object, spec: Spec) -> Any:
    """The observation with `function` applied to each of the entries that `spec` has."""
    return assemble(spec, (function(pick(observation, path)) for path, _ in spec.leaves()))


def entry_name(key: Hashable) -> str:
    """A module name for any key: no dot, no clash with an attribute, the same in every process."""
    if not isinstance(key, str | int | tuple | float | bytes):
        raise TypeError(f"The key {key!r} has no stable name. Use strings or integers.")
    kind, text = ("key", str.__str__(key)) if isinstance(key, str) else ("item", repr(key))
    return f"{kind}_{urllib.parse.quote(text, safe='').replace('.', '%2E')}"


def to_spec(source: Any) -> Spec:
    """From an int, a shape, a space, a TorchRL spec, or a dict or tuple of these."""
    if isinstance(source, Spec):
        return source
    kinds = _class_names(source)
    if "TensorSpec" in kinds:
        # A composite knows its batch dimensions. A single spec cannot tell them from its shape.
        return _torchrl_spec(source, batch_dims=len(source.shape) if "Composite" in kinds else 0)
    if isinstance(source, Mapping) or "Dict" in kinds:
        items = getattr(source, "spaces", source).items()
        return _dict_spec({key: to_spec(entry) for key, entry in items})
    if "Tuple" in kinds or (
        isinstance(source, tuple | list) and any(_is_not_a_size(part) for part in source)
    ):
        return Spec("Tuple", entries=tuple(enumerate(map(to_spec, source))))
    if "Space" in kinds or "Box" in kinds:
        return _space_spec(source, kinds)
    return Spec("Box", to_shape(source))


def to_shape(source: object) -> tuple[int, ...]:
    sizes = source if isinstance(source, tuple | list) else (source,)
    if any(isinstance(size, bool) or not hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"Expected an int, a tuple of ints or a space, got {source!r}.")
    shape = tuple(map(operator.index, sizes))
    if any(size < 1 for size in shape):
        raise ValueError(f"Every size in a shape must be 1 or more, got {shape}.")
    return shape


def _class_names(source: object) -> list[str]:
    return [cls.__name__ for cls in type(source).__mro__]


def _is_not_a_size(part: object) -> bool:
    is_space = not {"Space", "Box", "Dict", "TensorSpec"}.isdisjoint(_class_names(part))
    return is_space or isinstance(part, tuple | list | Mapping | Spec)


def _dict_spec(entries: Mapping[Any, Spec]) -> Spec:
    pairs = [(k.item() if isinstance(k, np.generic) else k, v) for k, v in entries.items()]
    return Spec("Dict", entries=tuple(sorted(pairs, key=lambda item: entry_name(item[0]))))


def _space_spec(space: Any, kinds: list[str]) -> Spec:
    known = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    kind = next((name for name in kinds if name in known), None)
    if kind is None:
        return Spec(kinds[0])
    if kind == "Box":
        low, high = space.low, space.high
    elif kind == "MultiBinary":
        low, high = 0, 1
    else:
        low = getattr(space, "start", 0)
        high = low + (space.n if kind == "Discrete" else space.nvec) - 1
    return _leaf_spec(kind, to_shape(space.shape), space.dtype, low, high)


def _torchrl_spec(spec: Any, batch_dims: int) -> Spec:
    kinds = _class_names(spec)
    if "Composite" in kinds:
        present = {key: entry for key, entry in spec.items() if entry is not None}
        return _dict_spec({k: _torchrl_spec(entry, batch_dims) for k, entry in present.items()})
    if "NonTensor" in kinds:
        return Spec(kinds[0])
    unbatched = spec[(0,) * batch_dims] if batch_dims else spec
    shape = to_shape(tuple(unbatched.shape))
    if "Bounded" in kinds:
        return _leaf_spec("Box", shape, spec.dtype, unbatched.low.cpu(), unbatched.high.cpu())
    if "Unbounded" in kinds:
        return _leaf_spec("Box", shape, spec.dtype, -math.inf, math.inf)
    if "Binary" in kinds:
        return _leaf_spec("MultiBinary", shape, spec.dtype, 0, 1)
    if "Categorical" in kinds:
        choices = unbatched.nvec.cpu() if "MultiCategorical" in kinds else unbatched.n
        return _leaf_spec(
            "MultiDiscrete" if shape else "Discrete", shape, spec.dtype, 0, choices - 1
        )
    return Spec(kinds[0])


def _leaf_spec(kind: str, shape: tuple[int, ...], dtype: object, low: object, high: object) -> Spec:
    dtype_name = str(dtype).removeprefix("torch.")
    return Spec(kind, shape, dtype_name, _compact(low, shape), _compact(high, shape))


def _compact(bound: object, shape: tuple[int, ...]) -> tuple[float, ...]:
    """`bound` may have any shape that broadcasts to `shape`."""
    values = np.asarray(bound).astype(float)
    if (values == values.flat[0]).all():
        return (float(values.flat[0]),)
    return tuple(np.broadcast_to(values, shape).ravel().tolist())


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def entry_text(path: Path) -> str:
    """How a message gives an entry."""
    return f"observation{path_text(path)}"


def flat_name(path: Path) -> str:
    """How exported files and logs name an entry."""
    return "/".join(map(str, path))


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


def is_finite(obs: object, spec: Spec) -> bool:
    """Tells whether no entry of the space holds NaN or infinity."""
    entries = (pick(obs, path) for path, _ in spec.leaves())
    return all((x.isfinite() if hasattr(x, "isfinite") else np.isfinite(x)).all() for x in entries)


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
