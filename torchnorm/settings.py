"""Turns constructor arguments into the `settings` tensor, and checks the ones that are loaded."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchnorm.kernels import slots

FORMAT_VERSION = 1


class _Rule(NamedTuple):
    slot: int
    low: float
    high: float
    wanted: str
    none_is_zero: bool = False


_TINY = math.ulp(0.0)
_HUGE = 1e300
_RULES = {
    "eps": _Rule(slots.EPS, 0, _HUGE, "a finite number, 0 or more"),
    "std_offset": _Rule(slots.STD_OFFSET, 0, _HUGE, "a finite number, 0 or more"),
    "std_floor": _Rule(slots.STD_FLOOR, 0, _HUGE, "a finite number, 0 or more"),
    "clip": _Rule(slots.CLIP, _TINY, _HUGE, "a finite number above 0, or None", True),
    # Larger values would overflow float64 when squared and summed.
    "max_abs": _Rule(slots.MAX_ABS, _TINY, 1e100, "above 0 and at most 1e100"),
    "until": _Rule(slots.UNTIL, _TINY, _HUGE, "a number of samples above 0, or None", True),
    "momentum": _Rule(slots.MOMENTUM, _TINY, 1, "above 0 and at most 1, or None", True),
    "gamma": _Rule(slots.GAMMA, 0, 1, "between 0 and 1"),
    "return_bound": _Rule(slots.RETURN_BOUND, _TINY, _HUGE, "above 0, or None", True),
}
_FLAGS = {"zero_nan": slots.ZERO_NAN, "per_batch": slots.PER_BATCH, "frozen": slots.FROZEN}


def encode(**arguments: Any) -> dict[int, float]:
    """The slots that hold `arguments`, with their values."""
    values = {}
    for name, argument in arguments.items():
        if name in _FLAGS:
            values[_FLAGS[name]] = float(bool(argument))
            continue
        rule = _RULES[name]
        absent = argument is None and rule.none_is_zero
        values[rule.slot] = 0.0 if absent else _checked(name, argument)
        if name == "clip":
            values[slots.CLIP_ON] = float(not absent)
    return values


def initial(**arguments: Any) -> list[float]:
    values = {slots.VERSION: float(FORMAT_VERSION), **encode(**arguments)}
    if values.get(slots.UNTIL) and values.get(slots.MOMENTUM):
        raise ValueError("With momentum= the count levels off and may never reach until=. Use one.")
    return [values.get(slot, 0.0) for slot in range(slots.COUNT)]


def scaled_until(until: Any, factor: int) -> float | None:
    return None if until is None else min(_checked("until", until) * factor, _HUGE)


def decode(values: Sequence[float], name: str) -> Any:
    if name in _FLAGS:
        return values[_FLAGS[name]] > 0.5
    rule = _RULES[name]
    if name == "clip" and values[slots.CLIP_ON] <= 0.5:
        return None
    return None if rule.none_is_zero and values[rule.slot] == 0 else values[rule.slot]


def check_version(version: float) -> None:
    if not abs(version - FORMAT_VERSION) < 0.5:
        raise ValueError(
            f"it has format version {version:g}, and this torchnorm reads {FORMAT_VERSION}. "
            "If a newer torchnorm saved it, upgrade"
        )


def check_loaded(values: Sequence[float]) -> None:
    for name in _RULES:
        if (value := decode(values, name)) is not None:
            _checked(name, value)


def _checked(name: str, argument: Any) -> float:
    rule = _RULES[name]
    complaint = f"{name} must be {rule.wanted}, got {argument!r}"
    if isinstance(argument, bool) or not hasattr(argument, "__float__"):
        raise TypeError(complaint)
    if not rule.low <= float(argument) <= rule.high:
        raise ValueError(complaint)
    return float(argument)
