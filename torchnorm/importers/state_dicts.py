"""Normalizers inside checkpoints of rsl_rl, rl_games, skrl and TorchRL."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from torchnorm import files, options
from torchnorm.files.foreign import ForeignFile, entries_of
from torchnorm.importers.formulas import FORMULAS
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.roles import Role, role_of
from torchnorm.normalizers.stats import assign_statistics

ASSUMED_COUNT = 1e8  # rsl_rl's runners stop learning after this many samples
HUGE_VARIANCE = 1e60  # its root still fits a float32
_TORCHRL_SEPARATOR = ".-|-."


def from_state_dict(
    state_or_path: object,
    prefix: str | None = None,
    *,
    eps: float | None = None,
    clip: float | None = None,
    decay: float | None = None,
    count: float | None = None,
) -> ObsNorm:
    """Import a normalizer from a checkpoint of rsl_rl, rl_games, skrl or TorchRL, as an `ObsNorm`.

    These libraries do not save their settings, so their defaults are assumed. Pass any that you
    changed.

    Args:
        state_or_path: The checkpoint or its file. No code in a file is run.
        prefix: The normalizer's name in the checkpoint; `torchnorm inspect` lists them. By default
            the one for the actor's observations is taken.
        eps: The library's epsilon.
        clip: The library's limit on the output. `math.inf` is no limit.
        decay: TorchRL's decay, whose default is 0.9999.
        count: Replaces the saved number of samples. The higher it is, the less new samples change
            the statistics.
    """
    count = None if count is None else options.at_least_zero("count", count)
    settings = Unsaved(eps, clip, decay, count)
    if isinstance(state_or_path, Mapping | tuple | list):
        checkpoint = Checkpoint(state_or_path, torch.as_tensor)
        return checkpoint.obs_norm(checkpoint.choose(prefix), settings)
    if not isinstance(state_or_path, str | os.PathLike):
        raise TypeError(f"Expected a state_dict or a path, got {type(state_or_path).__name__}.")
    with files.blaming(state_or_path), files.open_for_reading(state_or_path) as file:
        foreign = ForeignFile(file)
        checkpoint = Checkpoint(foreign.content, foreign.tensor)
        return checkpoint.obs_norm(checkpoint.choose(prefix), settings)


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """What a checkpoint does not say. None stands for the library's default."""

    eps: float | None = None
    clip: float | None = None
    decay: float | None = None
    count: float | None = None


@dataclasses.dataclass(frozen=True)
class StatisticsKeys:
    """One normalizer: its library, and the keys of its statistics."""

    peer: str
    mean: str
    spread: str
    count: str

    @property
    def library(self) -> str:
        """Sample Factory has rl_games' class and formula, under names of its own."""
        is_borrowed = re.search(r"obs_normalizer\.running_mean_std\.|returns_normalizer", self.mean)
        return "Sample Factory" if self.peer == "rl_games" and is_borrowed else self.peer


class Checkpoint:
    """`found` has the normalizers in it, by prefix."""

    def __init__(self, content: object, as_tensor: Callable[[Any], Tensor]) -> None:
        self._entries, self._as_tensor = entries_of(content), as_tensor
        self.found = normalizers_among(self._entries)

    def role(self, name: str) -> Role:
        return role_of(name, self.found)

    def choose(self, prefix: str | None) -> str:
        if not self.found:
            raise ValueError(f"There are no statistics of {', '.join(FORMULAS)} in this state.")
        if prefix is None:
            best = min(map(self.role, self.found))
            matches = [name for name in self.found if self.role(name) == best]
        elif (wanted := prefix.strip(".")) in self.found:
            matches = [wanted]
        else:
            matches = [name for name in self.found if f".{wanted}." in f".{name}."]
        if len(matches) != 1:
            listing = ", ".join(f"{name!r} ({found.library})" for name, found in self.found.items())
            raise ValueError(f"Choose one normalizer with prefix=. There are: {listing}.")
        if prefix is None and (role := self.role(matches[0])) != Role.ACTOR:
            warnings.warn(
                f"There is no normalizer of the actor's observations here. By its name, "
                f"{matches[0]!r} is for {role!s}. If you want that one, say so with prefix=.",
                stacklevel=3,
            )
        return matches[0]

    def obs_norm(self, name: str, settings: Unsaved) -> ObsNorm:
        found = self.found[name]
        mean, var = self._tensor(found.mean), self._tensor(found.spread)
        count = self._tensor(found.count) if found.count in self._entries else torch.tensor(0)
        if mean.shape != var.shape:
            raise ValueError(f"{found.mean} and {found.spread} differ in shape.")
        if found.peer == "rsl_rl":
            std = var[0].double()
            mean, var = mean[0], std * std.abs()  # a negative one stays so, and is refused
        elif found.peer == "TorchRL":
            mean, var = _debiased(mean, var, count, settings.decay)
        else:
            # They subtract the rounded mean, which shows in near-constant features.
            mean, var = _without_infinite_variance(mean.float(), var)
        if settings.count is not None:
            count = torch.tensor(settings.count, dtype=torch.float64)
        elif not count.any() and mean.any():
            warnings.warn(
                f"{name!r} does not say how many samples it has seen; assuming {ASSUMED_COUNT:g}, "
                "so that new ones do not replace its statistics. Pass count=.",
                stacklevel=3,
            )
            count = torch.tensor(ASSUMED_COUNT)
        norm = FORMULAS[found.peer].obs_norm(tuple(mean.shape), settings.eps, settings.clip)
        assign_statistics(norm, mean=mean, var=var, count=count)
        return norm

    def _tensor(self, key: str) -> Tensor:
        return self._as_tensor(self._entries[key]).detach().cpu()


def normalizers_among(entries: Collection[str]) -> dict[str, StatisticsKeys]:
    normalizers = {}
    for key in entries:
        start, _, entry = key.partition(_TORCHRL_SEPARATOR)
        owner, dot, name = start.rpartition(".")
        ending = _TORCHRL_SEPARATOR + entry if entry else ""
        for peer, formula in FORMULAS.items():
            if name != formula.mean or bool(entry) != (peer == "TorchRL"):
                continue
            found = StatisticsKeys(
                peer, *(owner + dot + other + ending for other in formula.state_names)
            )
            # Older rsl_rl saves no count. Elsewhere, the count tells a normalizer from a BatchNorm.
            if found.spread in entries and (found.count in entries or peer == "rsl_rl"):
                normalizers[".".join([owner, *entry.split(_TORCHRL_SEPARATOR)]).strip(".")] = found
    return normalizers


def _without_infinite_variance(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """The source divides in float32, and so gives 0 for such a feature, whatever its mean."""
    is_infinite = var.float().isposinf() & mean.isfinite()
    if is_infinite.any():
        features = is_infinite.flatten().nonzero().flatten().tolist()
        warnings.warn(
            f"The variance is infinite in {len(features)} features, such as {features[:5]}, so "
            f"the policy sees 0 for them. It is imported as {HUGE_VARIANCE:g}, with that effect.",
            stacklevel=4,
        )
    return mean.masked_fill(is_infinite, 0), var.double().masked_fill(is_infinite, HUGE_VARIANCE)


def _debiased(
    loc: Tensor, squares: Tensor, count: Tensor, decay: float | None
) -> tuple[Tensor, Tensor]:
    """TorchRL's mean and variance, in its own precision, since its rounding affects the result."""
    if decay is None:
        warnings.warn(
            "TorchRL does not save its decay; assuming 0.9999. Pass decay=.", stacklevel=4
        )
        decay = 0.9999
    decay = options.positive("decay", decay, high=1)
    weight = 1.0 if decay == 1 else (1 - (count * math.log(decay)).exp()).to(loc.dtype)
    return loc / weight, ((squares - loc.pow(2)) / weight).clamp(min=0)
