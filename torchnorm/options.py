"""The rules for options. Each checks what a user passed, and gives it as a built-in value."""

import difflib
import functools
import math
import numbers
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from torch import nn

Rule = Callable[[str, object], object]  # from an option's name and value to its plain form
MAX_LAYERS = 100
_WORDS = {"true": True, "false": False}


class Default(float):
    """Marks an argument that was left at its default, so that a file or a module may differ."""


GAMMA = Default(0.99)


def _unboxed(value: Any) -> Any:
    """A NumPy scalar, or an array or tensor without dimensions, as a Python value."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def flag(name: str, value: object) -> bool:
    value = _unboxed(value)
    if isinstance(value, str) and value.lower() in _WORDS:
        return _WORDS[value.lower()]
    if value is None or (isinstance(value, numbers.Real) and value in (0, 1)):
        return bool(value)
    raise ValueError(f"{name} must be True or False, got {value!r}")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _refusal(name: str, value: object, kind: str, low: float, high: float) -> ValueError:
    if high < math.inf:
        kind = f"between {low:g} and {high:g}"
    elif low > -math.inf:
        kind += f", {low:g} or more"
    return ValueError(f"{name} must be {kind}, got {value!r}")


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    value = _unboxed(value)
    if not (is_number(value) and low <= value <= high):
        raise _refusal(name, value, "a number", low, high)
    return float(value)


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    value = _unboxed(value)
    if not (is_number(value) and low <= value <= high) or value % 1:
        raise _refusal(name, value, "an integer", low, high)
    return int(value)


def positive(name: str, value: object, high: float = math.inf) -> float:
    value = _unboxed(value)
    if not (is_number(value) and 0 < value <= high):
        limit = f" and at most {high:g}" if high < math.inf else ""
        raise ValueError(f"{name} must be a number above 0{limit}, got {value!r}")
    return float(value)


fraction = functools.partial(number, low=0, high=1)
at_least_zero = functools.partial(number, low=0)
count = functools.partial(integer, low=1)
count_or_zero = functools.partial(integer, low=0)


def or_none(rule: Rule) -> Rule:
    return lambda name, value: None if value is None else rule(name, value)


def or_word(word: str, rule: Rule) -> Rule:
    return lambda name, value: (
        word if isinstance(value, str) and value == word else rule(name, value)
    )


def one_of(*choices: str) -> Rule:
    def choice(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        return str(value)

    return choice


def layer_sizes(name: str, value: Any) -> tuple[int, ...]:
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str | bytes | Mapping | set)
    sizes: list[Any] = [_unboxed(size) for size in value] if is_sequence else [None]
    sizes = [int(size) if isinstance(size, str) and size.isdigit() else size for size in sizes]
    if len(sizes) > MAX_LAYERS or not all(is_number(n) and n >= 1 and not n % 1 for n in sizes):
        raise ValueError(
            f"{name} must be up to {MAX_LAYERS} positive integers, as in (256, 256); got {value!r}"
        )
    return tuple(map(int, sizes))


def keys(name: str, value: object) -> tuple[Hashable, ...] | None:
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


def unknown(owner: str, name: str, known: Collection[str], aliases: Mapping[str, str]) -> TypeError:
    """The error for an option that `owner` lacks. `aliases` are other libraries' names for ours."""
    candidates = {ours: ours for ours in known} | {k: v for k, v in aliases.items() if v in known}
    nearest = difflib.get_close_matches(name, candidates, n=1, cutoff=0.7)
    hint = (
        f"Did you mean {candidates[nearest[0]]!r}?" if nearest else f"It has: {', '.join(known)}."
    )
    return TypeError(f"{owner} has no option {name!r}. {hint}")


def require_callable_part(part: object) -> None:
    """Refuses a `policy=` that is given, but cannot be called."""
    if part is not None and not callable(part):
        raise TypeError(f"policy= takes a function or a module, got {type(part).__name__}.")


def with_forward(module: nn.Module) -> nn.Module:
    """Gives the module, which must act by itself since no `policy=` names a part."""
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(
            f"{type(module).__name__} has no forward. Name the part that acts, as in "
            "policy=agent.actor_mean."
        )
    return module


def not_a_module(thing: object) -> TypeError:
    """The error of a function that works in place on a module, and so cannot convert one."""
    advice = " torchnorm.load(model) gives an agent with a copy of an SB3 model's weights."
    is_model = hasattr(thing, "get_vec_normalize_env")
    return TypeError(
        f"Expected an agent or an nn.Module, got {type(thing).__name__}." + advice * is_model
    )
