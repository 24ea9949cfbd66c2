"""Running mean and variance."""

import math
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from torchnorm.inputs import as_tensor, is_compiling, read_flags, read_values
from torchnorm.kernels import torch_backend
from torchnorm.kernels.dispatch import Binder
from torchnorm.kernels.interface import State, Values
from torchnorm.load_checks import check_entry
from torchnorm.normalizer import Normalizer, normalizers_in
from torchnorm.spaces import to_shape

Checked = tuple[State, Values, Values | None, torch.dtype]


class SampleLayout(NamedTuple):
    """One sample, read as (rows, features, inner). Only `channel_dim` makes the ends exceed 1."""

    shape: tuple[int, ...]
    rows: int = 1
    inner: int = 1


class Moments(Normalizer):
    """The buffers of a running mean and variance, without the way they are fed."""

    _LEARNED: ClassVar[dict[str, float]] = {
        "running_mean": 0.0,
        "running_var": 1.0,
        "running_count": 0.0,
        "skipped_count": 0.0,
    }

    running_mean: Tensor
    running_var: Tensor

    @property
    def eps(self) -> float:
        return cast(float, self.read_setting("eps"))

    @eps.setter
    def eps(self, value: float) -> None:
        self.write_settings(eps=value)

    @property
    def clip(self) -> float | None:
        return cast(float | None, self.read_setting("clip"))

    @clip.setter
    def clip(self, value: float | None) -> None:
        self.write_settings(clip=value)

    def sample_layout(self) -> SampleLayout:
        """Internal."""
        return SampleLayout(())

    def merge(self, other: "Moments") -> None:
        """Add the samples that `other` has seen. A frozen normalizer ignores them."""
        if not isinstance(other, Moments) or _layout(other) != _layout(self):
            found = _layout(other) if isinstance(other, Moments) else type(other).__name__
            raise ValueError(f"Cannot merge {found} into a normalizer of {_layout(self)}.")
        for mine, theirs in zip(normalizers_in(self), normalizers_in(other), strict=True):
            assert isinstance(mine, Moments)
            mine.absorb_moments(
                {name: b.to(mine.settings.device) for name, b in theirs.named_buffers()}
            )

    def absorb_moments(self, other: dict[str, Tensor]) -> None:
        """Internal. `merge`, from buffers by name."""
        learning = torch_backend.is_learning(self.running_count, self.settings, self.pause_depth)
        mine = self.running_count, self.running_mean, self.running_var
        weight = other["running_count"] * learning
        pooled = torch_backend.pool(*mine, weight, other["running_mean"], other["running_var"])
        skipped = self.skipped_count
        torch_backend.store(skipped, skipped + other["skipped_count"] * learning)
        if "running_peak" in other:
            peak = self.get_buffer("running_peak")
            torch_backend.store(peak, peak.maximum(other["running_peak"] * learning))
        names = "running_count", "running_mean", "running_var"
        self.overwrite_learned(dict(zip(names, pooled, strict=True)))

    def assign_statistics(self, **statistics: Any) -> None:
        """Internal. Set any of `mean`, `var`, `count`, or refuse. A number fills all features."""
        checked = {}
        for short_name, given in statistics.items():
            name = f"running_{short_name}"
            shape = self.running_mean.shape
            value = as_tensor(given, self.settings.device).detach().double()
            checked[name] = value.reshape(()).expand(shape) if value.numel() == 1 else value
            try:
                check_entry(name, checked[name], shape)
            except ValueError as error:
                raise ValueError(f"Cannot set {short_name}: {error}") from None
        self.overwrite_learned(checked)
        self.sync_history.mark()


def _layout(norm: Moments) -> str:
    """Names and shapes of the statistics, which two normalizers must share to be merged."""
    shapes = (
        f"{name} {tuple(buffer.shape)}"
        for name, buffer in norm.named_buffers()
        if name.endswith(("running_mean", "running_peak"))
    )
    return ", ".join(shapes)


class RunningMeanStd(Moments):
    """The mean and biased variance of every feature, over all samples so far.

    Args:
        shape: The shape of one sample.
        until: Stop learning once this many samples are in.
        momentum: The share of its weight that the past loses at each update. None forgets nothing.
        max_abs: Values beyond this, like NaN and infinities, are skipped.
    """

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        until: float | None = None,
        momentum: float | None = None,
        max_abs: float = 1e20,
    ) -> None:
        super().__init__()
        self._create_moments(to_shape(shape), None, until=until, momentum=momentum, max_abs=max_abs)

    def _create_moments(
        self, shape: tuple[int, ...], channel_dim: int | None, **settings: Any
    ) -> None:
        self._shape = shape
        statistics_shape, self._inner, self._rows_per_sample = shape, 1, 1
        if channel_dim is not None:
            if not -len(shape) <= channel_dim < len(shape):
                raise ValueError(
                    f"channel_dim={channel_dim} is outside the shape {shape}. "
                    "It counts the dimensions of one observation, without the batch."
                )
            channel_dim %= len(shape)
            statistics_shape = (shape[channel_dim],)
            self._inner = math.prod(shape[channel_dim + 1 :])
            self._rows_per_sample = math.prod(shape[:channel_dim])
        self._channel_dim = channel_dim
        self._binder = Binder(math.prod(statistics_shape), self._inner)
        self._create_state(statistics_shape, **settings)
        if channel_dim is not None and settings["until"]:  # the count is of pixels, not images
            self.write_settings(until=settings["until"] * self._inner * self._rows_per_sample)

    def update(self, x: Any, mask: Any = None) -> None:
        """Learn from `x`, shaped (..., *shape). Rows whose `mask` is false are left out."""
        self._execute(self._check(x, mask), True, False)

    def sample_layout(self) -> SampleLayout:
        """Internal."""
        return SampleLayout(self._shape, self._rows_per_sample, self._inner)

    def check_batch(self, x: Any) -> None:
        """Internal. Raises where `update` would."""
        self._check(x, None)

    def _tensors(self) -> tuple[Tensor, ...]:
        b: dict[str, Any] = self._buffers  # attribute access on a module is ten times slower
        return (
            b["running_mean"],
            b["running_var"],
            b["running_count"],
            b["skipped_count"],
            b["settings"],
            b["pause_depth"],
        )

    def _normalize(self, x: Any, mask: Any, learn: bool) -> Any:
        """The result is an array if that is what the back end made."""
        if not is_compiling() and mask is None and (shortcut := self._binder.shortcut):
            result = shortcut.observe(self._buffers, x, self._shape, learn)
            if result is not None:
                if shortcut.skipped:
                    self.alerts.about_skips(self.skipped_count)
                return result
        return self._execute(self._check(x, mask), learn, True)

    def _check(self, x: Any, mask: Any) -> Checked:
        """Everything that can refuse a batch, so that a refusal changes nothing."""
        state = self._binder.bind(self._tensors(), x)
        x, out_dtype = read_values(x, state)
        shape = tuple(x.shape)
        leading = len(shape) - len(self._shape)
        if shape[leading:] != self._shape:
            raise ValueError(
                f"{type(self).__name__} expects trailing shape {self._shape}, got {shape}. "
                "Was it made or saved for another environment?"
            )
        if mask is not None:
            mask = read_flags(mask, shape[:leading], state, "mask")
            if self._rows_per_sample > 1:
                repeat = mask.repeat_interleave if isinstance(mask, Tensor) else mask.repeat
                mask = repeat(self._rows_per_sample)
        return state, x, mask, out_dtype

    def _execute(self, checked: Checked, learn: bool, emit: bool) -> Any:
        state, x, mask, out_dtype = checked
        result = state.backend.observe(state, x, mask, learn, out_dtype if emit else None)
        if learn and state.maybe_skipped:
            self.alerts.about_skips(self.skipped_count)
        return result

    def _denormalize(self, y: Any) -> Tensor:
        state, y, _, out_dtype = self._check(y, None)
        mean, var, _, _, settings, _ = state.tensors
        y = as_tensor(y, state.device)
        return torch_backend.denormalize(y, mean, var, settings, self._inner).to(out_dtype)

    def extra_repr(self) -> str:
        if not self._buffers:
            return ""
        channels = "" if self._channel_dim is None else f", channel_dim={self._channel_dim}"
        return f"shape={self._shape}{channels}"
