"""A normalizer's state: what its `settings` tensor holds, and the checks of what is loaded."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm._compat.torch_internals import saved_tensors
from torchnorm.kernels import slots
from torchnorm.kernels.torch_internals import is_readable

FORMAT_VERSION = 1
MAX_ABS = 1e20  # by default, larger values count as bad, like NaN


class _Setting(NamedTuple):
    slot: int
    rule: Callable[[str, object], float]
    none_is_zero: bool = False


_SETTINGS = {
    "eps": _Setting(slots.EPS, options.at_least_zero),
    "std_offset": _Setting(slots.STD_OFFSET, options.at_least_zero),
    "std_floor": _Setting(slots.STD_FLOOR, options.at_least_zero),
    "clip": _Setting(slots.CLIP, options.positive, none_is_zero=True),
    # Larger values would overflow float64 when squared and summed.
    "max_abs": _Setting(slots.MAX_ABS, functools.partial(options.positive, high=1e100)),
    "until": _Setting(slots.UNTIL, options.positive, none_is_zero=True),
    "momentum": _Setting(slots.MOMENTUM, functools.partial(options.positive, high=1), True),
    "gamma": _Setting(slots.GAMMA, options.fraction),
    "return_bound": _Setting(slots.RETURN_BOUND, options.positive, none_is_zero=True),
}
_FLAGS = {"zero_nan": slots.ZERO_NAN, "per_batch": slots.PER_BATCH, "frozen": slots.FROZEN}
_NEVER_NEGATIVE = ("running_var", "running_count", "running_peak", "skipped_count")


def encode_settings(**arguments: object) -> dict[int, float]:
    """The slots that hold `arguments`, with their values."""
    values = {}
    for name, argument in arguments.items():
        if name in _FLAGS:
            values[_FLAGS[name]] = float(
                argument if type(argument) is bool else options.flag(name, argument)
            )
            continue
        setting = _SETTINGS[name]
        absent = argument is None and setting.none_is_zero
        values[setting.slot] = 0.0 if absent else _checked(name, argument)
        if name == "clip":
            values[slots.CLIP_ON] = float(not absent)
    return values


def initial_settings(clear: object = "after", **arguments: object) -> list[float]:
    values = {slots.VERSION: float(FORMAT_VERSION), **encode_settings(**arguments)}
    if options.one_of("after", "before")("clear", clear) == "before":
        values[slots.GAMMA] = -values[slots.GAMMA]
    if values.get(slots.UNTIL) and values.get(slots.MOMENTUM):
        raise ValueError("With momentum= the count levels off and may never reach until=. Use one.")
    return [values.get(slot, 0.0) for slot in range(slots.COUNT)]


def scaled_until(until: object, factor: int) -> float | None:
    return None if until is None else min(_checked("until", until) * factor, sys.float_info.max)


def decode_setting(values: Sequence[float], name: str) -> Any:
    if name in _FLAGS:
        return values[_FLAGS[name]] > 0.5
    if name == "clear":
        return "before" if math.copysign(1, values[slots.GAMMA]) < 0 else "after"
    if name == "gamma":
        return abs(values[slots.GAMMA])
    setting = _SETTINGS[name]
    if name == "clip" and values[slots.CLIP_ON] <= 0.5:
        return None
    return None if setting.none_is_zero and values[setting.slot] == 0 else values[setting.slot]


def decode_settings(values: Sequence[float]) -> dict[str, Any]:
    return {name: decode_setting(values, name) for name in (*_SETTINGS, *_FLAGS, "clear")}


def _check_version(version: float) -> None:
    if not abs(version - FORMAT_VERSION) < 0.5:
        raise ValueError(
            f"it has format version {version:g}, and this torchnorm reads {FORMAT_VERSION}. "
            "If a newer torchnorm saved it, upgrade"
        )


def _check_settings(values: Sequence[float]) -> None:
    for name in _SETTINGS:
        if (value := decode_setting(values, name)) is not None:
            _checked(name, value)


def _checked(name: str, argument: object) -> float:
    if isinstance(argument, bool) or not hasattr(argument, "__float__"):
        raise TypeError(f"{name} must be a number, got {argument!r}")
    try:
        return _SETTINGS[name].rule(name, float(argument))
    except ValueError as error:
        hint = ". Pass such a number, or None to switch it off" * _SETTINGS[name].none_is_zero
        raise ValueError(f"{error}{hint}") from None


def check_state(norm: nn.Module, state_dict: Mapping[str, object], prefix: str) -> bool:
    """False if `state_dict` holds nothing at all for `norm`."""
    expected = {
        f"{prefix}{path}{'.' if path else ''}{name}": tensor
        for path, module in norm.named_modules()
        for name, tensor in saved_tensors(module).items()
    }
    given = {key for key in state_dict if key.startswith(prefix)}
    if not given & expected.keys():
        return False
    # Settings go first: another format version explains any other difference.
    for key in sorted(given | expected.keys(), key=lambda k: (not k.endswith("settings"), k)):
        try:
            if key not in given:
                raise ValueError("it is missing, and half a state would be silently wrong")
            if key not in expected:
                raise ValueError("this normalizer has no such entry. Is it of another kind?")
            check_entry(key.rpartition(".")[2], state_dict[key], expected[key].shape)
        except ValueError as error:
            raise RuntimeError(f"Cannot load {key!r} into {type(norm).__name__}: {error}") from None
    return True


def check_entry(name: str, value: object, shape: torch.Size) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"expected a floating-point tensor, got {found}")
    readable = is_readable(value := value.detach())
    if name == "settings":
        if readable and value.numel():
            _check_version(float(value.flatten()[slots.VERSION]))
        if value.numel() > slots.COUNT:
            raise ValueError("it has further settings. If a newer torchnorm saved it, upgrade")
    if value.ndim != 1 if name == "returns" else value.shape != shape:
        raise ValueError(
            f"expected shape {tuple(shape)}, got {tuple(value.shape)}. "
            "Was it saved for another environment?"
        )
    if not readable:
        return
    if not value.isfinite().all():
        raise ValueError("it holds NaN or infinity")
    if name in _NEVER_NEGATIVE and (value < 0).any():
        raise ValueError("it holds a negative value")
    if name == "quantiles" and not 0 <= value[0] < value[1] <= 1:
        raise ValueError("expected two rising values between 0 and 1")
    if name == "settings":
        _check_settings(value.tolist())
