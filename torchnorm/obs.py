"""Observation normalization."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch

from torchnorm.inputs import Batch, is_compiling, to_tensor
from torchnorm.kernels import torch_backend
from torchnorm.kernels.dispatch import is_readable
from torchnorm.nested import Path, path_text, pick, with_entries
from torchnorm.normalizer import Normalizer
from torchnorm.spaces import Spec, entry_name, to_spec
from torchnorm.stats import Checked, RunningMeanStd

_Tensor = torch.Tensor
_USUAL_FORMULA = {"eps": 1e-8, "std_offset": 0.0, "std_floor": 0.0, "clip": 10.0}


class ObsNorm(RunningMeanStd):
    """`(x - mean) / sqrt(var + eps)`, clipped, with statistics that live in `state_dict`.

    `norm(x)` never learns, `update(x)` only learns, and `observe(x)` does both in one pass.

    Args:
        shape_or_space: One observation: an int, a shape, a space, or a dict or tuple of these.
        eps: Added to the variance.
        std_offset: With it the divisor is `max(sqrt(var + eps) + std_offset, std_floor)`.
        std_floor: The least divisor.
        clip: The output's limit on both sides. None for no limit.
        keys: The entries of a dict to normalize; a tuple is a nested key. Default: every Box.
        channel_dim: For images, the dimension of one observation along which statistics are kept.
            With a dict it applies to entries of three or more dimensions, or is itself a dict.
        until: Stop learning once this many samples are in.
        momentum: The share of its weight that the past loses at each update. None forgets nothing.
        max_abs: Values beyond this, like NaN and infinities, stay out of the statistics.
        zero_nan: Give 0 for NaN, which otherwise stays NaN.
    """

    __constants__ = ("_is_nested",)
    __jit_unused_properties__: ClassVar[list[str]] = [
        *RunningMeanStd.__jit_unused_properties__,
        "std_offset",
        "std_floor",
    ]
    _script_shape: list[int]

    def __init__(
        self,
        shape_or_space: Any,
        *,
        eps: float = 1e-8,
        std_offset: float = 0.0,
        std_floor: float = 0.0,
        clip: float | None = 10.0,
        keys: Iterable[Hashable] | None = None,
        channel_dim: int | Mapping[Any, Any] | None = None,
        until: float | None = None,
        momentum: float | None = None,
        max_abs: float = 1e20,
        zero_nan: bool = False,
    ) -> None:
        Normalizer.__init__(self)
        spec = to_spec(shape_or_space)
        settings: dict[str, Any] = {"eps": eps, "clip": clip, "until": until}
        settings |= {"std_offset": std_offset, "std_floor": std_floor}
        settings |= {"momentum": momentum, "max_abs": max_abs, "zero_nan": zero_nan}
        self._is_nested = spec.is_nested
        self._names: dict[Hashable, str] = {}
        if spec.is_nested:
            self._create_entries(spec, _chosen_paths(spec, keys), channel_dim, settings)
        elif spec.kind != "Box":
            raise TypeError(f"ObsNorm needs a Box space, or a Dict or Tuple with one; got {spec}.")
        elif keys is not None or isinstance(channel_dim, Mapping):
            raise ValueError(f"Keys need a dict observation, but this one has shape {spec.shape}.")
        else:
            self._create_moments(spec.shape, channel_dim, **settings)
            self._spec = spec
            self._script_shape = list(spec.shape)

    def _create_entries(
        self, spec: Spec, paths: list[Path], channel_dim: Any, settings: dict[str, Any]
    ) -> None:
        self._order = tuple(key for key, _ in spec.entries)
        for key, entry in spec.entries:
            below = [path[1:] for path in paths if path[0] == key]
            if not below:
                continue
            if isinstance(channel_dim, Mapping):
                entry_channel_dim = channel_dim.get(key)
            else:
                has_image = any(len(leaf.shape) >= 3 for _, leaf in entry.leaves())
                entry_channel_dim = channel_dim if has_image else None
            keys = below if entry.is_nested else None
            self._names[key] = entry_name(key)
            norm = ObsNorm(entry, keys=keys, channel_dim=entry_channel_dim, **settings)
            self.add_module(self._names[key], norm)
        if isinstance(channel_dim, Mapping) and (unknown := set(channel_dim) - set(self._names)):
            raise KeyError(f"channel_dim names {unknown}; normalized are {list(self._names)}.")

    def forward(self, x: Batch) -> Batch:
        """Normalize without learning. Differentiable in `x`."""
        if torch.jit.is_scripting():
            if self._is_nested:
                raise TypeError("Script each entry's normalizer, norm[key], or use jit.trace.")
            else:
                statistics = self.running_mean, self.running_var, self.settings
                return torch_backend.scripted(x, *statistics, self._script_shape, self._inner)
        else:
            if not is_compiling() and self.alerts.wrappers:
                self.alerts.if_applied_by_wrapper()
            if self._is_nested:
                return self._run_nested(x, None, False, _as_result)
            return to_tensor(self._normalize(x, None, False))

    def update(self, x: Any, mask: Any = None) -> None:
        """Learn from `x`, shaped (..., *shape). Rows whose `mask` is false are left out."""
        for _, leaf, batch in self._check_all(x, mask):
            leaf._execute(batch, True, False)

    def observe(self, x: Any, mask: Any = None) -> Any:
        """Learn from `x` unless in eval mode, then normalize it with the new statistics."""
        if not (learn := self.training):
            for _, leaf in self.leaves():
                leaf.alerts.if_blank(leaf.running_count)
        if not is_compiling() and self.alerts.wrappers:
            self.alerts.if_applied_by_wrapper()
        if self._is_nested:
            return self._run_nested(x, mask, learn, _as_result)
        y = self._normalize(x, mask, learn)
        return y if type(y) is _Tensor else to_tensor(y)

    def inverse(self, y: Any) -> Any:
        """The raw values of normalized `y`. What was clipped stays at the limit."""
        return self._rebuild(y, {p: leaf._denormalize(pick(y, p)) for p, leaf in self.leaves()})

    @property
    def std_offset(self) -> float:
        return cast(float, self.read_setting("std_offset"))

    @std_offset.setter
    def std_offset(self, value: float) -> None:
        self.write_settings(std_offset=value)

    @property
    def std_floor(self) -> float:
        return cast(float, self.read_setting("std_floor"))

    @std_floor.setter
    def std_floor(self, value: float) -> None:
        self.write_settings(std_floor=value)

    def __repr__(self) -> str:
        """With the formula's unusual settings. Agents compare `extra_repr` to notice new layers."""
        text = super().__repr__()
        if self._is_nested or not is_readable(self.settings):
            return text
        formula = {name: self.read_setting(name) for name in _USUAL_FORMULA}
        unusual = [f"{name}={v}" for name, v in formula.items() if v != _USUAL_FORMULA[name]]
        return text.replace(self.extra_repr(), ", ".join([self.extra_repr(), *unusual]), 1)

    def __getitem__(self, key: Hashable) -> "ObsNorm":
        """The normalizer of one entry. A tuple is a nested key."""
        if key in self._names:
            return cast(ObsNorm, self._modules[self._names[key]])
        if isinstance(key, tuple) and key and key[0] in self._names:
            return self[key[0]][key[1:]] if key[1:] else self[key[0]]
        raise KeyError(f"No normalizer for {key!r}; there are {list(self._names)}.")

    def entry_keys(self) -> list[Hashable]:
        """Internal. The keys that are normalized; none unless the observation is structured."""
        return list(self._names)

    def key_order(self) -> tuple[Hashable, ...]:
        """Internal. All keys of a structured observation, as the output has them."""
        return self._order

    def leaf_spec(self) -> Spec:
        """Internal. The space of a normalizer without entries."""
        return self._spec

    def process(self, x: Any, mask: Any, learn: bool, convert: Callable[[Any, Any], Any]) -> Any:
        """Internal. `observe` without its warnings, giving `convert(result, raw)` per entry.

        A result is an array where the back end made one.
        """
        if self._is_nested:
            return self._run_nested(x, mask, learn, convert)
        return convert(self._normalize(x, mask, learn), x)

    def leaves(self, path: Path = ()) -> list[tuple[Path, "ObsNorm"]]:
        """Internal. The normalizers that have statistics, with their keys."""
        if not self._is_nested:
            return [(path, self)]
        entries: dict[str, Any] = self._modules
        return [
            leaf for key, name in self._names.items() for leaf in entries[name].leaves((*path, key))
        ]

    def _run_nested(
        self, x: Any, mask: Any, learn: bool, convert: Callable[[Any, Any], Any]
    ) -> Any:
        if mask is None and not is_compiling():
            entries = [(path, leaf, pick(x, path)) for path, leaf in self.leaves()]
            if all(leaf._fits_plainly(value) for _, leaf, value in entries):
                return self._rebuild(
                    x, {p: convert(leaf._normalize(v, None, learn), v) for p, leaf, v in entries}
                )
        results = {
            path: convert(leaf._execute(batch, learn, True), pick(x, path))
            for path, leaf, batch in self._check_all(x, mask)
        }
        return self._rebuild(x, results)

    def _fits_plainly(self, x: Any) -> bool:
        """A quick test, after which an entry may learn before the next one is looked at."""
        is_real = (type(x) is np.ndarray and x.dtype.kind in "fu") or (
            type(x) is torch.Tensor and x.dtype is torch.float32 and x.is_cpu
        )
        return is_real and x.shape[x.ndim - len(self._shape) :] == self._shape

    def _check_all(self, x: Any, mask: Any) -> list[tuple[Path, "ObsNorm", Checked]]:
        """All entries are checked before any learns, so that a failure changes no key."""
        if not self._is_nested:
            return [((), self, self._check(x, mask))]
        return [(path, leaf, leaf._check_at(x, path, mask)) for path, leaf in self.leaves()]

    def _check_at(self, container: Any, path: Path, mask: Any) -> Checked:
        value = pick(container, path)
        try:
            return self._check(value, mask)
        except (TypeError, ValueError) as error:
            raise type(error)(f"observation{path_text(path)}: {error}") from None

    def _rebuild(self, x: Any, results: dict[Path, Any], path: Path = ()) -> Any:
        if not self._is_nested:
            return results[path]
        entries = {key: self[key]._rebuild(x[key], results, (*path, key)) for key in self._names}
        return with_entries(x, entries, self._order)


def _as_result(result: Any, raw: Any) -> torch.Tensor:
    return to_tensor(result)


def _chosen_paths(spec: Spec, keys: Iterable[Hashable] | None) -> list[Path]:
    boxes = [path for path, leaf in spec.leaves() if leaf.kind == "Box"]
    chosen = boxes if keys is None else []
    for key in [keys] if isinstance(keys, str) else keys or ():
        is_path = isinstance(key, tuple) and key not in dict(spec.entries)
        start = cast(Path, key) if is_path else (key,)
        matches = [path for path in boxes if path[: len(start)] == start]
        if not matches:
            known = ", ".join(map(path_text, boxes))
            raise KeyError(f"keys= names {key!r}, which is no Box entry. These are: {known}.")
        chosen += matches
    if not chosen:
        raise ValueError(f"Nothing to normalize: no Box entry of {spec} is chosen.")
    return chosen
