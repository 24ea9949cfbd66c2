"""Normalizers inside checkpoints of rsl_rl, rl_games, skrl and TorchRL."""

import math
import os
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnorm import files
from torchnorm.files.inert import (
    MAX_BYTES,
    Described,
    checked_shape,
    class_name,
    parse_torch_zip,
)
from torchnorm.importers._formulas import FORMULAS
from torchnorm.nested import flatten
from torchnorm.obs import ObsNorm

_TORCHRL_SEPARATOR = ".-|-."
_STORAGES = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "Long": "<i8", "Int": "<i4"}


def from_state_dict(
    state_or_path: Any,
    prefix: str | None = None,
    *,
    eps: float | None = None,
    clip: float | None = None,
    decay: float | None = None,
) -> ObsNorm:
    """A normalizer of rsl_rl, rl_games, skrl or TorchRL, from a checkpoint or its file.

    Nothing in a file runs. These libraries don't save their settings, so their defaults apply.

    Args:
        prefix: Which normalizer, if there are several. The error for that lists them.
        eps: The source's epsilon, if it was not the default.
        clip: The same for its clip; `math.inf` for none.
        decay: The same for TorchRL's decay (0.9999).
    """
    if isinstance(state_or_path, Mapping):
        return _convert(flatten(state_or_path), torch.as_tensor, prefix, eps, clip, decay)
    if not isinstance(state_or_path, str | os.PathLike):
        raise TypeError(f"Expected a state_dict or a path, got {type(state_or_path).__name__}.")
    # Not torch.load: these checkpoints often hold objects that weights_only=True refuses.
    with (
        files.blaming(state_or_path),
        files.open_for_reading(state_or_path) as file,
        zipfile.ZipFile(file) as archive,
    ):
        content, folder = parse_torch_zip(archive)
        entries = flatten(content)
        return _convert(entries, lambda v: _tensor(v, archive, folder), prefix, eps, clip, decay)


def _tensor(value: Any, archive: zipfile.ZipFile, folder: str) -> Tensor:
    if class_name(value) == "_rebuild_parameter":
        value = value.args[0]
    if not isinstance(value, Described) or class_name(value) != "_rebuild_tensor_v2":
        raise ValueError(f"expected a tensor, found {class_name(value)}.")
    storage, offset, shape, strides = value.args[:4]
    dtype = _STORAGES[class_name(storage.args[1]).removesuffix("Storage")]
    content = files.read_member(archive, f"{folder}/" + storage.args[2], MAX_BYTES)
    flat = torch.from_numpy(np.frombuffer(content, dtype).copy())
    if math.prod(checked_shape(shape)) > len(flat):
        raise ValueError("it holds a tensor that is larger than its data.")
    return flat.as_strided(shape, checked_shape(strides), offset)


def _candidates(entries: Mapping[str, Any]) -> dict[str, tuple[str, list[str]]]:
    """For each normalizer's prefix: its library, and the keys of its mean, spread and count."""
    found = {}
    for key in entries:
        start, _, entry = key.partition(_TORCHRL_SEPARATOR)
        owner, dot, name = start.rpartition(".")
        ending = _TORCHRL_SEPARATOR + entry if entry else ""
        for peer, formula in FORMULAS.items():
            keys = [owner + dot + other + ending for other in formula.state_names]
            if (
                name == formula.mean
                and all(k in entries for k in keys)
                and bool(entry) == (peer == "TorchRL")
            ):
                found[".".join([owner, *entry.split(_TORCHRL_SEPARATOR)]).strip(".")] = peer, keys
    return found


def _choose(found: Mapping[str, tuple[str, list[str]]], prefix: str | None) -> str:
    if not found:
        raise ValueError(f"There are no statistics of {', '.join(FORMULAS)} in this state.")
    wanted = None if prefix is None else prefix.strip(".")
    if wanted in found:
        return str(wanted)
    matches = [name for name in found if wanted is None or f".{wanted}." in f".{name}."]
    if len(matches) != 1:
        listing = ", ".join(f"{name!r} ({peer})" for name, (peer, _) in found.items())
        raise ValueError(f"Choose one normalizer with prefix=. There are: {listing}.")
    return matches[0]


def _convert(
    entries: Mapping[str, Any],
    as_tensor: Callable[[Any], Tensor],
    prefix: str | None,
    eps: float | None,
    clip: float | None,
    decay: float | None,
) -> ObsNorm:
    found = _candidates(entries)
    peer, keys = found[_choose(found, prefix)]
    mean, var, count = (as_tensor(entries[key]).detach().cpu() for key in keys)
    if mean.shape != var.shape:
        raise ValueError(f"{keys[0]} and {keys[1]} differ in shape.")
    if peer == "rsl_rl":
        mean, var = mean[0], var[0].double() * var[0].abs()
    elif peer == "TorchRL":
        mean, var = _debiased(mean, var, count, decay)
    else:
        mean = mean.float()  # they subtract the rounded mean, which shows in near-constant features
    norm = FORMULAS[peer].obs_norm(tuple(mean.shape), eps, clip)
    norm.assign_statistics(mean=mean, var=var, count=count)
    return norm


def _debiased(
    loc: Tensor, squares: Tensor, count: Tensor, decay: float | None
) -> tuple[Tensor, Tensor]:
    """In the source's precision: its variance is a difference, and the rounding is part of it."""
    if decay is None:
        warnings.warn(
            "TorchRL does not save its decay; assuming 0.9999. Pass decay=.", stacklevel=4
        )
        decay = 0.9999
    if not 0 < decay <= 1:
        raise ValueError(f"decay must be above 0 and at most 1, got {decay}")
    weight = 1.0 if decay == 1 else (1 - (count * math.log(decay)).exp()).to(loc.dtype)
    return loc / weight, ((squares - loc.pow(2)) / weight).clamp(min=0)
