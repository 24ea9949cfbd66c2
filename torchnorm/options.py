"""Checks the options that users pass, and turns them into built-in Python values."""

import difflib
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

MAX_LAYERS = 100
_WORDS = {"true": True, "false": False}


def _unboxed(value: Any) -> Any:
    """A NumPy scalar, or an array or tensor without dimensions, as a Python value."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def flag(name: str, value: Any) -> bool:
    value = _unboxed(value)
    if isinstance(value, str) and value.lower() in _WORDS:
        return _WORDS[value.lower()]
    if value is None or (isinstance(value, numbers.Real) and value in (0, 1)):
        return bool(value)
    raise ValueError(f"{name} must be True or False, got {value!r}")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def number(
    name: str, value: Any, whole: bool = False, low: float | None = None, high: float = math.inf
) -> Any:
    """Between `low` and `high`; without `low`, above 0."""
    value = _unboxed(value)
    fits = is_number(value) and not (whole and value % 1)
    if not (fits and (value > 0 if low is None else low <= value <= high)):
        wanted = "an integer" if whole else "a number"
        if high < math.inf:
            wanted = f"between {low:g} and {high:g}"
        elif low != -math.inf:
            wanted += " above 0" if low is None else f", {low:g} or more"
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value) if whole else float(value)


def layer_sizes(name: str, value: Any) -> tuple[int, ...]:
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str | bytes | Mapping | set)
    sizes: list[Any] = [_unboxed(size) for size in value] if is_sequence else [None]
    sizes = [int(size) if isinstance(size, str) and size.isdigit() else size for size in sizes]
    if len(sizes) > MAX_LAYERS or not all(is_number(n) and n >= 1 and not n % 1 for n in sizes):
        raise ValueError(
            f"{name} must be up to {MAX_LAYERS} positive integers, as in (256, 256); got {value!r}"
        )
    return tuple(map(int, sizes))


def keys(name: str, value: Any) -> tuple[Any, ...] | None:
    """One string stands for one key."""
    if value is None:
        return None
    if not isinstance(value, Collection) or len(value) == 0:
        raise ValueError(f'{name} must be a list of keys, as in ["policy"]; got {value!r}')
    return (value,) if isinstance(value, str) else tuple(map(_unboxed, value))


def bounds(name: str, value: Any) -> tuple[Any, Any] | None:
    """(low, high), each a number or a tuple with one for each element."""
    if value is None:
        return None
    try:
        low, high = (np.asarray(bound, float).ravel() for bound in value)
        is_valid = not isinstance(value, str) and np.isfinite([*low, *high]).all()
        is_valid = is_valid and (low < high).all()
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"{name} must be (low, high), finite and rising; got {value!r}")
    return _one_or_tuple(low.tolist()), _one_or_tuple(high.tolist())


def _one_or_tuple(values: Sequence[float]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return str(value)


def unknown(owner: str, name: str, known: Collection[str], aliases: Mapping[str, str]) -> TypeError:
    """The error for an option that `owner` lacks. `aliases` are other libraries' names for ours."""
    candidates = {ours: ours for ours in known} | {k: v for k, v in aliases.items() if v in known}
    nearest = difflib.get_close_matches(name, candidates, n=1, cutoff=0.7)
    hint = (
        f"Did you mean {candidates[nearest[0]]!r}?" if nearest else f"It has: {', '.join(known)}."
    )
    return TypeError(f"{owner} has no option {name!r}. {hint}")
