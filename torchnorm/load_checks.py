"""Refuses a normalizer's damaged state, by name, before any of it is copied."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm import settings as settings_codec
from torchnorm.kernels import slots
from torchnorm.kernels.probes import is_readable

_NEVER_NEGATIVE = ("running_var", "running_count", "running_peak", "skipped_count")


def check_state(norm: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> bool:
    """False if `state_dict` holds nothing at all for `norm`."""
    expected = {
        f"{prefix}{path}{'.' if path else ''}{name}": tensor
        for path, module in norm.named_modules()
        for name, tensor in (*module._buffers.items(), *module._parameters.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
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


def check_entry(name: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"expected a floating-point tensor, got {found}")
    readable = is_readable(value := value.detach())
    if name == "settings" and readable and value.numel():
        settings_codec.check_version(float(value.flatten()[slots.VERSION]))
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
        settings_codec.check_loaded(value.tolist())
