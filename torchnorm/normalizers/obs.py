"""Observation normalization."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels import torch_backend
from torchnorm.kernels.interface import EMIT, KEEP_ARRAYS, LEARN
from torchnorm.kernels.torch_backend import NORMALIZE, is_tracing_with_ops
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.base import Normalizer
from torchnorm.normalizers.calls import check_entries_apart, leading_shape
from torchnorm.normalizers.inputs import Device, Numbers, Observation, is_compiling
from torchnorm.normalizers.ranges import checked_range, quantile_range
from torchnorm.normalizers.state import MAX_ABS, initial_settings
from torchnorm.normalizers.stats import RunningMeanStd
from torchnorm.spaces import (
    Path,
    Spec,
    entry_name,
    entry_text,
    flat_name,
    path_text,
    paths_under,
    pick,
    to_spec,
    with_entries,
)

Array = Tensor | np.ndarray
Key = TypeVar("Key")
_OBSERVE = LEARN | EMIT
_RANGE_COUNT = 1e8  # with a small count, a narrow range would pass for a constant feature
_USUAL_FORMULA = {"eps": 1e-8, "std_offset": 0.0, "std_floor": 0.0, "clip": 10.0}


class ObsNorm(RunningMeanStd):
    """Normalizes observations by their running mean and variance, which `state_dict` holds.

    The output is `(x - mean) / sqrt(var + eps)`, clipped. `norm(x)` only normalizes, `update(x)`
    only learns, and `observe(x)` does both in one pass. For a dict or tuple, each entry has its own
    normalizer, `norm[key]`.

    Args:
        shape_or_space: Describes one observation: an int, a shape, a space, or a dict or tuple of
            these.
        eps: Added to the variance, so that a constant feature is not divided by 0.
        std_offset: Added to the standard deviation, as some libraries do instead. The full divisor
            is `max(sqrt(var + eps) + std_offset, std_floor)`.
        std_floor: The smallest divisor.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        keys: The entries of a dict to normalize; by default every Box. The others pass through
            unchanged. A tuple is a nested key.
        channel_dim: For images: keep one mean and variance per channel, not per pixel. It counts
            the dimensions of one observation, without the batch. For a dict it applies to all
            entries of three or more dimensions, or is itself a dict by key.
        until: Stop learning once this many samples have been seen. None never stops.
        momentum: How fast old samples are forgotten: the share of their weight that they lose at
            each update. None weighs all samples alike.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.
        zero_nan: Output 0 where the input is NaN. By default NaN stays NaN.
        device: Where the statistics live. None is torch's default device.

    Attributes:
        running_mean (Tensor): The mean of each feature, in float64. It starts at 0.
        running_var (Tensor): The biased variance of each feature, in float64. It starts at 1.
        running_count (Tensor): How many samples each feature has seen, in float64.
    """

    __constants__ = ("_is_nested",)
    __jit_unused_properties__: ClassVar[list[str]] = [
        *RunningMeanStd.__jit_unused_properties__,
        "std_offset",
        "std_floor",
    ]
    _NEEDS_STATISTICS = True
    _script_shape: list[int]

    def __init__(
        self,
        shape_or_space: object,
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
        device: Device = None,
    ) -> None:
        Normalizer.__init__(self)
        spec = to_spec(shape_or_space)
        settings: dict[str, Any] = {"eps": eps, "clip": clip, "until": until}
        settings |= {"std_offset": std_offset, "std_floor": std_floor, "device": device}
        settings |= {"momentum": momentum, "max_abs": max_abs, "zero_nan": zero_nan}
        self._is_nested = spec.is_nested
        self._names: dict[Hashable, str] = {}
        if spec.is_nested:
            self._create_entries(spec, _chosen_paths(spec, keys), channel_dim, settings)
            if keys is None:
                _warn_about_flags(spec)
        elif spec.kind != "Box":
            raise TypeError(f"ObsNorm needs a Box space, or a Dict or Tuple with one; got {spec}.")
        elif keys is not None or isinstance(channel_dim, Mapping):
            raise ValueError(f"Keys need a dict observation, but this one has shape {spec.shape}.")
        else:
            self._create_moments(spec.shape, channel_dim, **settings)
            self._spec = spec
            self._script_shape = list(spec.shape)

    @staticmethod
    def from_range(low: Numbers, high: Numbers) -> "ObsNorm":
        """Make a frozen normalizer that maps `low` to -1 and `high` to 1, and does not clip.

        A feature whose limits are equal is only centred. The `mean` is the range's middle, `std`
        is half its width, and the count is 1e8.

        Args:
            low: The lower limit of each feature, shaped like one sample, or one number for all.
            high: The upper limit, likewise.
        """
        lows, highs = checked_range(low, high)
        norm = ObsNorm(lows.shape, eps=0.0, clip=None)
        half_widths = np.where(lows < highs, (highs - lows) / 2, 1.0)
        norm._constants = {  # so that `reset_parameters` and `to_empty` keep the range
            "running_mean": ((lows + highs) / 2).tolist(),
            "running_var": (half_widths**2).tolist(),
            "running_count": _RANGE_COUNT,
            "settings": initial_settings(eps=0.0, clip=None, max_abs=MAX_ABS, frozen=True),
        }
        norm.reset_parameters()
        return norm

    @staticmethod
    def from_quantiles(
        data: Numbers | Iterable[Numbers], low: float = 0.01, high: float = 0.99
    ) -> "ObsNorm":
        """Do `from_range` with two quantiles of each feature, or its extremes if those are equal.

        NaN, infinite and huge values are left out.

        Args:
            data: An array or tensor shaped (samples, *shape), or an iterable of such batches.
            low: The quantile that is mapped to -1.
            high: The quantile that is mapped to 1.
        """
        return ObsNorm.from_range(*quantile_range(data, low, high))

    def _create_entries(
        self, spec: Spec, paths: list[Path], channel_dim: object, settings: dict[str, Any]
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

    @overload
    def forward(self, x: Array, *, out: Observation | None = None) -> Tensor: ...
    @overload
    def forward(self, x: dict[Key, Any], *, out: Observation | None = None) -> dict[Key, Any]: ...
    @overload
    def forward(self, x: Observation, *, out: Observation | None = None) -> Any: ...
    def forward(self, x: Observation, *, out: Any = None) -> Any:
        """Normalize `x` without learning from it. Gradients reach `x`. `out` is as in `observe`."""
        if is_compiling():
            if out is None and (y := self._as_one_op(x)) is not None:
                return y
        elif self._alerts.wrappers:
            self._alerts.warn_if_applied_by_wrapper()
        if self._is_nested:
            return self._rebuild(x, self._run_entries(EMIT, x, None, out))
        return self._plan(EMIT, x, None, out)(x, None, out)

    if TYPE_CHECKING:  # torch says that a module's call takes and gives anything
        __call__ = forward

    def _as_one_op(self, x: Observation) -> Tensor | None:
        """Takes the usual input past `_plan`. Each call of a graph checks all that Dynamo read."""
        if self._is_nested or type(x) is not Tensor or not is_tracing_with_ops():
            return None
        mean, var = self.running_mean, self.running_var
        if not (
            self._channel_dim is None
            and not self._alerts.was_passed_over
            and x.shape[x.ndim - mean.ndim :] == mean.shape
            and x.is_floating_point()
            and x.device == mean.device
            and mean.dtype == var.dtype == torch.float64
        ):
            return None
        self._alerts.note_compiled_use()
        y: Tensor = NORMALIZE(x, mean, var, self.settings, None, 1)
        return y.to(x.dtype)

    def _scripted_forward(self, x: Tensor) -> Tensor:
        if self._is_nested:
            raise TypeError("Script each entry's normalizer, norm[key], or use jit.trace.")
        else:
            mean, var, shape = self.running_mean, self.running_var, self._script_shape
            return torch_backend.scripted(x, mean, var, self.settings, None, shape, self._inner)

    # TorchScript and the legacy ONNX exporter fail on `out=`. Both read `__wrapped__` instead.
    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def update(self, x: Observation, mask: Numbers | None = None) -> None:
        """Add `x` to the statistics. It learns in eval mode too, but not when frozen.

        Args:
            x: One sample or a batch, shaped (..., *shape).
            mask: One flag per sample. Those whose flag is false are not learned from.
        """
        if self._is_nested:
            self._run_entries(LEARN, x, mask, None)
        else:
            self._plan(LEARN, x, mask, None)(x, mask, None)

    @overload
    def observe(
        self, x: Array, mask: Numbers | None = None, *, out: Observation | None = None
    ) -> Tensor: ...
    @overload
    def observe(
        self, x: dict[Key, Any], mask: Numbers | None = None, *, out: Observation | None = None
    ) -> dict[Key, Any]: ...
    @overload
    def observe(
        self, x: Observation, mask: Numbers | None = None, *, out: Observation | None = None
    ) -> Any: ...
    def observe(self, x: Observation, mask: Numbers | None = None, *, out: Any = None) -> Any:
        """Learn from `x` unless in eval mode, then normalize it with the new statistics.

        Args:
            x: One sample or a batch, shaped (..., *shape).
            mask: One flag per sample. Those whose flag is false are not learned from.
            out: A tensor to write the result into, which may be `x` itself. For a dict or tuple it
                holds a tensor for each normalized entry; its other entries are left alone.
        """
        work = _OBSERVE
        if not self.training:
            work = EMIT
            for _, leaf in self._leaves():
                leaf._alerts.warn_if_blank(leaf.running_count)
        if not is_compiling() and self._alerts.wrappers:
            self._alerts.warn_if_applied_by_wrapper()
        if self._is_nested:
            return self._rebuild(x, self._run_entries(work, x, mask, out))
        return self._plan(work, x, mask, out)(x, mask, out)

    @overload
    def inverse(self, y: Array) -> Tensor: ...
    @overload
    def inverse(self, y: dict[Key, Any]) -> dict[Key, Any]: ...
    @overload
    def inverse(self, y: Observation) -> Any: ...
    def inverse(self, y: Observation) -> Any:
        """Turn normalized values `y` back into raw ones. Clipping cannot be undone."""
        return self._rebuild(y, {p: leaf._denormalize(pick(y, p)) for p, leaf in self._leaves()})

    @property
    def std_offset(self) -> float:
        """What is added to the standard deviation. It can be set."""
        return cast(float, self._read_setting("std_offset"))

    @std_offset.setter
    def std_offset(self, value: float) -> None:
        self._write_settings(std_offset=value)

    @property
    def std_floor(self) -> float:
        """The smallest divisor. It can be set."""
        return cast(float, self._read_setting("std_floor"))

    @std_floor.setter
    def std_floor(self, value: float) -> None:
        self._write_settings(std_floor=value)

    def __repr__(self) -> str:
        """Adds unusual settings. They stay out of `extra_repr`, by which agents compare layers."""
        text = super().__repr__()
        if self._is_nested or not is_readable(self.settings):
            return text
        formula = {name: self._read_setting(name) for name in _USUAL_FORMULA}
        unusual = [f"{name}={v}" for name, v in formula.items() if v != _USUAL_FORMULA[name]]
        return text.replace(self.extra_repr(), ", ".join([self.extra_repr(), *unusual]), 1)

    def __getitem__(self, key: Hashable) -> "ObsNorm":
        """The normalizer of the entry `key` of a dict or tuple. A tuple is a nested key."""
        if key in self._names:
            return cast(ObsNorm, self._modules[self._names[key]])
        if isinstance(key, tuple) and key and key[0] in self._names:
            return self[key[0]][key[1:]] if key[1:] else self[key[0]]
        raise KeyError(f"No normalizer for {key!r}; there are {list(self._names)}.")

    def _entry_keys(self) -> list[Hashable]:
        """The keys that are normalized; none unless the observation is structured."""
        return list(self._names)

    def _resized(self, spec: Spec) -> "ObsNorm":
        """Makes a normalizer without entries a blank one for `spec`, and returns it."""
        self._spec, self._script_shape = spec, list(spec.shape)
        self._set_shape(spec.shape, None)
        self._constants = {n: v for n, v in self._constants.items() if n not in self._LEARNED}
        for name, blank in self._LEARNED.items():
            self.register_buffer(name, self.settings.new_full(spec.shape, blank))
        self.reset()
        return self

    def _set_entry(self, key: Hashable, norm: "ObsNorm | None") -> None:
        """Adds an entry to a dict's normalizer, or drops one."""
        entries = {known: self._modules.pop(name) for known, name in self._names.items()}
        entries[key] = norm
        keys = {*self._order, key} - ({key} if norm is None else set())
        self._order = tuple(sorted(keys, key=entry_name))
        self._names = {k: entry_name(k) for k in self._order if entries.get(k) is not None}
        for known, name in self._names.items():
            self.add_module(name, entries[known])

    def _process(
        self, x: Observation, mask: Numbers | None, learn: bool, convert: Callable[[Any, Any], Any]
    ) -> Any:
        """`observe` without its warnings, giving `convert(result, raw)` per entry.

        A result is an array where the back end made one.
        """
        work = (_OBSERVE if learn else EMIT) | KEEP_ARRAYS
        if not self._is_nested:
            return convert(self._plan(work, x, mask, None)(x, mask, None), x)
        results = self._run_entries(work, x, mask, None)
        return self._rebuild(x, {path: convert(y, pick(x, path)) for path, y in results.items()})

    def _leaves(self, path: Path = ()) -> list[tuple[Path, "ObsNorm"]]:
        """The normalizers that have statistics, with their keys."""
        if not self._is_nested:
            return [(path, self)]
        entries: dict[str, Any] = self._modules
        return [
            leaf
            for key, name in self._names.items()
            for leaf in entries[name]._leaves((*path, key))
        ]

    def _mean_and_divisor(self) -> tuple[Any, Any]:
        if not self._is_nested:
            return super()._mean_and_divisor()
        entries = {key: self[key] for key in self._names}
        return {k: n.mean for k, n in entries.items()}, {k: n.std for k, n in entries.items()}

    def _figures(self, x: Any) -> dict[str, Tensor]:
        if not self._is_nested:
            return super()._figures(x)
        return {
            flat_name((*path, name)): value
            for path, leaf in self._leaves()
            for name, value in leaf._figures(None if x is None else pick(x, path)).items()
        }

    def _note_use_while_blank(self, x: Observation) -> None:
        is_batch = isinstance(x, Tensor) and x.numel() > math.prod(self._shape)
        self._alerts.note_use_while_blank(
            self._buffers, is_batch and self.training and torch.is_grad_enabled()
        )

    def _run_entries(
        self, work: int, x: Observation, mask: Numbers | None, out: Observation | None
    ) -> dict[Path, object]:
        """Checks all entries before any learns, so that an error leaves every one unchanged."""
        plans, inputs = {}, {}
        outs: dict[Path, Any] = {}
        for path, leaf in self._leaves():
            inputs[path] = pick(x, path)
            outs[path] = None if out is None else pick(out, path, "out")
            if is_compiling() and isinstance(inputs[path], Tensor):  # where no `except` can rename
                owner = f"{entry_text(path)}: ObsNorm"
                leading_shape(inputs[path], leaf._sample(), owner)
            try:
                plans[path] = leaf._plan(work, inputs[path], mask, outs[path])
            except (TypeError, ValueError) as error:
                raise type(error)(f"{entry_text(path)}: {error}") from None
        if out is not None and not is_compiling():
            check_entries_apart(outs, inputs)
        return {path: plan(inputs[path], mask, outs[path]) for path, plan in plans.items()}

    def _rebuild(self, x: Any, results: Mapping[Path, object], path: Path = ()) -> Any:
        if not self._is_nested:
            return results[path]
        modules: dict[str, Any] = self._modules
        entries = {
            key: modules[name]._rebuild(x[key], results, (*path, key))
            for key, name in self._names.items()
        }
        return with_entries(x, entries, self._order)


def _warn_about_flags(spec: Spec) -> None:
    flags = [
        path_text(path)
        for path, leaf in spec.leaves()
        if leaf.kind == "Box"
        and leaf.dtype.startswith(("int", "uint", "bool"))
        and (leaf.low, leaf.high) == ((0,), (1,))
    ]
    if flags:
        warnings.warn(
            f"ObsNorm will normalize observation{', '.join(flags)}, which holds only 0 and 1, as "
            "an action mask does. Name the entries to normalize with keys=.",
            stacklevel=3,
        )


def _chosen_paths(spec: Spec, keys: Iterable[Hashable] | None) -> list[Path]:
    boxes = [path for path, leaf in spec.leaves() if leaf.kind == "Box"]
    chosen = boxes if keys is None else []
    for key in [keys] if isinstance(keys, str) else keys or ():
        if not (matches := paths_under(key, boxes)):
            known = ", ".join(map(path_text, boxes))
            raise KeyError(f"keys= names {key!r}, which is not a Box entry. These are: {known}.")
        chosen += matches
    if not chosen:
        raise ValueError(f"Nothing to normalize: no Box entry of {spec} is chosen.")
    return chosen
