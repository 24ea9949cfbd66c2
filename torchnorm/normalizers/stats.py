"""Running mean and variance."""

import math
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from torchnorm import options
from torchnorm._compat.torch_internals import assert_in_graph
from torchnorm.kernels import slots, torch_backend
from torchnorm.kernels.dispatch import Binder, Binding, describe
from torchnorm.kernels.interface import EMIT, LEARN, Buffers, ObservePlan, State
from torchnorm.kernels.memory import check_buffers
from torchnorm.kernels.torch_internals import is_readable, is_vmapped
from torchnorm.normalizers.alerts import PASSED_OVER
from torchnorm.normalizers.base import (
    Normalizer,
    blank_buffers,
    is_blank,
    learned_buffers,
    normalizers_in,
)
from torchnorm.normalizers.calls import (
    Sample,
    check_out_memory,
    leading_shape,
    plan_observation,
    planned,
)
from torchnorm.normalizers.inputs import (
    Device,
    Numbers,
    as_tensor,
    is_compiling,
    output_dtype,
    read_values,
)
from torchnorm.normalizers.state import check_entry, scaled_until
from torchnorm.spaces import to_shape


class Moments(Normalizer):
    """A running mean and variance. Subclasses decide what is added to them."""

    _LEARNED: ClassVar[dict[str, float]] = {
        "running_mean": 0.0,
        "running_var": 1.0,
        "running_count": 0.0,
        "skipped_count": 0.0,
    }

    running_mean: Tensor
    running_var: Tensor
    _binder: Binder

    @property
    def eps(self) -> float:
        """What is added to the variance before dividing. It can be set."""
        return cast(float, self._read_setting("eps"))

    @eps.setter
    def eps(self, value: float) -> None:
        self._write_settings(eps=value)

    @property
    def clip(self) -> float | None:
        """The output's limit on both sides, or None. It can be set."""
        return cast(float | None, self._read_setting("clip"))

    @clip.setter
    def clip(self, value: float | None) -> None:
        self._write_settings(clip=value)

    @property
    def mean(self) -> Any:
        """A copy of the mean, in float64. For a dict or tuple, a dict of them by key."""
        return self._mean_and_divisor()[0]

    @property
    def std(self) -> Any:
        """The divisor, likewise: the standard deviation, with `eps` and any floor."""
        return self._mean_and_divisor()[1]

    def _mean_and_divisor(self) -> tuple[Any, Any]:
        return centre_and_divisor(self)

    def _figures(self, x: Any) -> dict[str, Tensor]:
        figures = super()._figures(x)
        for name, values in zip(("mean", "std"), centre_and_divisor(self), strict=True):
            if values.ndim:
                figures[f"{name}_min"], figures[f"{name}_max"] = values.aminmax()
            else:
                figures[name] = values
        if x is not None:
            clipped = reaches_clip(self, x)
            figures["clipped"] = clipped.sum(dtype=torch.float64) / max(clipped.numel(), 1)
        return figures

    def _sample(self) -> Sample:
        return Sample(())

    def _kernel_state(self) -> State:
        """The buffers, checked so that a kernel may read them by their addresses."""
        return self._binder.checked_state(self._buffers, self._alerts)

    def merge(self, other: "Moments") -> None:
        """Add all samples that the normalizer `other` has seen. A frozen normalizer adds none."""
        if not isinstance(other, Moments) or _statistics_text(other) != _statistics_text(self):
            found = _statistics_text(other) if isinstance(other, Moments) else type(other).__name__
            raise ValueError(f"Cannot merge {found} into a normalizer of {_statistics_text(self)}.")
        for mine, theirs in zip(normalizers_in(self), normalizers_in(other), strict=True):
            assert isinstance(mine, Moments)
            absorb_moments(
                mine, {name: b.to(mine.settings.device) for name, b in theirs.named_buffers()}
            )

    def limit_count(self, count: float) -> None:
        """Let all samples so far weigh as `count` at most, so that new ones matter again.

        The mean and the variance stay as they are, except that a constant feature's variance
        becomes exactly 0. With several processes, call it on each of them after `sync`.
        """
        count = options.positive("count", count)
        for norm in normalizers_in(self):
            assert isinstance(norm, Moments)
            pixels = norm._sample().rows * norm._sample().inner
            lower_count(norm, norm.running_count.new_tensor(count * pixels))

    def _plan(self, work: int, x: object, mask: Numbers | None, out: Tensor | None) -> ObservePlan:
        """The function that runs this call. All checks are here, so an error changes nothing."""
        buffers: Buffers = self._buffers
        alerts = self._alerts  # a module's attributes are slow to reach
        if not is_compiling():
            alerts.readings.check(buffers["running_var"], work & LEARN)
        elif work == EMIT:
            alerts.note_compiled_use()
        if alerts.was_passed_over:
            self._require_statistics(may_learn=bool(self.training or work & LEARN))
        binding = self._binder.bind(buffers, alerts)
        if not binding.is_pinned:
            if work == EMIT and not is_compiling() and self.training and torch.is_grad_enabled():
                if is_vmapped(binding.state.mean):
                    alerts.warn_about_stacked_copies()
                elif alerts.may_be_blank and is_readable(binding.state.mean):
                    self._note_use_while_blank(x)
            return self._new_plan(binding, work, x, mask, out)
        if not work & LEARN:
            alerts.count_use(buffers)
            if alerts.may_be_blank and work == EMIT:
                self._note_use_while_blank(x)
        is_alone = mask is None and out is None
        if is_alone and (kept := binding.latest.get(work)) and kept.suits(x):
            return kept.plan
        key = work, describe(x), describe(mask), describe(out)
        kept = binding.plans.get(key) or binding.keep(
            key, self._new_plan(binding, work, x, mask, out), x if is_alone else None
        )
        if kept.suits:
            binding.latest[work] = kept
        if out is not None:
            check_out_memory(out, x)
        return kept.plan

    def _require_statistics(self, may_learn: bool) -> None:
        """Refuses to stand in for statistics that a load has passed over, except to learn anew."""
        if is_compiling():
            if not may_learn:
                assert_in_graph(self.running_count.any() | self.running_mean.any(), PASSED_OVER)
        elif not is_blank(self):
            self._alerts.was_passed_over = False
        elif self.is_frozen or not may_learn:
            raise RuntimeError(PASSED_OVER)

    def _note_use_while_blank(self, x: Any) -> None:
        self._alerts.may_be_blank = False  # only observations are lost without statistics

    def _new_plan(
        self, binding: Binding, work: int, x: object, mask: Numbers | None, out: Tensor | None
    ) -> ObservePlan:
        if work & LEARN and not is_compiling():
            self._links.require_buffers_as_tied(self.settings)
        sample, owner = self._sample(), type(self).__name__
        return planned(plan_observation, binding, sample, owner, work, x, mask, out)

    def _denormalize(self, y: Numbers) -> Tensor:
        if not is_compiling():
            self._alerts.readings.check(self.running_var)
        if self._alerts.was_passed_over:
            self._require_statistics(may_learn=self.training)
        return torch_backend.denormalize(*self._state_and_values(y)).to(output_dtype(y))

    def _state_and_values(self, x: Numbers) -> tuple[State, Tensor]:
        """Gives the arguments of a function of the plain-torch back end."""
        state = self._binder.bind(self._buffers, self._alerts).state
        values = read_values(x, state.device)
        leading_shape(values, self._sample(), type(self).__name__)
        return state, values


def _statistics_text(norm: Moments) -> str:
    """Names and shapes of the statistics, which two normalizers must share to be merged."""
    shapes = (
        f"{name} {tuple(buffer.shape)}"
        for name, buffer in norm.named_buffers()
        if name.endswith(("running_mean", "running_peak"))
    )
    return ", ".join(shapes)


def centre_and_divisor(norm: Moments) -> tuple[Tensor, Tensor]:
    """Gives copies of the mean and of the divisor."""
    peak = norm._buffers.get("running_peak")
    divisor = torch_backend.divisor(norm.running_var, norm.settings, peak)
    centre, divisor = torch_backend.snapshot(norm.running_mean.clone(), divisor)
    return centre, divisor


def reaches_clip(norm: Moments, x: Numbers) -> Tensor:
    """Tells for each value of `x` whether its output is at the clip."""
    state, values = norm._state_and_values(x)
    y = torch_backend.normalize(state, values.detach().double(), torch.float64)
    return (y.abs() >= state.settings[slots.CLIP]) & (state.settings[slots.CLIP_ON] > 0.5)


def is_learning(norm: Moments) -> Tensor:
    """False while it is frozen or paused, and once it has reached `until`."""
    return torch_backend.is_learning(norm.running_count, norm.settings, norm.pause_depth)


def resolution(mean: Tensor) -> Tensor:
    """Changes below this may be float32's rounding."""
    return 1e-6 * mean.abs().clamp(min=1e-2)


def magnifies_rounding(norm: Moments, dtype: torch.dtype, by: float = 1e-5) -> bool:
    """Tells whether rounding the input to `dtype` can move the output `by` so much."""
    centre, divisor = centre_and_divisor(norm)
    return bool((centre.abs() * torch.finfo(dtype).eps > 2 * by * divisor).any())


def constant_features(norm: Moments) -> Tensor:
    """Whether each feature has been constant so far."""
    mean, var = norm.running_mean, norm.running_var
    # gymnasium's and SB3's prior gives a constant feature a variance of this size.
    from_prior = 1.01e-4 * (1 + mean**2) / norm.running_count.clamp(min=1)
    return (var.sqrt() <= resolution(mean)) | ((var <= from_prior) & (var >= 0.97 * from_prior))


def lower_count(norm: Moments, most: Tensor) -> None:
    # A variance that is only a library's prior could not be known for that under another count.
    is_prior = constant_features(norm) & (norm.running_count > most)
    var, count = norm.running_var.masked_fill(is_prior, 0), norm.running_count.minimum(most)
    norm._overwrite_learned({"running_var": var, "running_count": count})
    norm._sync_history.mark()


def overwrite_features(norm: Moments, features: Tensor, values: dict[str, Tensor]) -> None:
    """Where `features` is true. All ranks must do the same, after a sync."""
    now = learned_buffers(norm)
    norm._overwrite_learned(
        {name: value.where(features, now[name]) for name, value in values.items()}
    )
    norm._sync_history.mark()


def absorb_moments(norm: Moments, other: dict[str, Tensor]) -> None:
    """`norm.merge`, from buffers by name."""
    check_buffers(dict(norm.named_buffers(recurse=False)))
    check_buffers(other)
    learning = is_learning(norm)
    merged = {name: buffer.clone() for name, buffer in learned_buffers(norm).items()}
    own = merged["running_count"], merged["running_mean"], merged["running_var"]
    weight = other["running_count"] * learning
    torch_backend.merge_into(*own, weight, other["running_mean"], other["running_var"])
    merged["skipped_count"] = norm.skipped_count + other["skipped_count"] * learning
    if "running_peak" in other:
        merged["running_peak"] = merged["running_peak"].maximum(other["running_peak"] * learning)
    norm._overwrite_learned(merged)


def assign_statistics(norm: Moments, **statistics: object) -> None:
    """Set any of `mean`, `var` and `count`, or refuse. A number fills all features."""
    norm._overwrite_learned(_checked_statistics(norm, statistics, "set"))
    norm._sync_history.mark()


def _checked_statistics(norm: Moments, given: dict[str, object], verb: str) -> dict[str, Tensor]:
    checked, shape = {}, norm.running_mean.shape
    for short_name, numbers in given.items():
        name, value = f"running_{short_name}", as_tensor(numbers, norm.settings.device).detach()
        checked[name] = (value.reshape(()).expand(shape) if value.numel() == 1 else value).double()
        try:
            check_entry(name, checked[name], shape)
        except ValueError as error:
            raise ValueError(f"Cannot {verb} {short_name}: {error}") from None
    return checked


class RunningMeanStd(Moments):
    """The mean and biased variance of every feature, over all samples so far.

    It only keeps statistics. `ObsNorm` also normalizes with them.

    Args:
        shape: The shape of one sample.
        until: Stop learning once this many samples have been seen. None never stops.
        momentum: How fast old samples are forgotten: the share of their weight that they lose at
            each update. None weighs all samples alike.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.
        device: Where the statistics live. None is torch's default device.

    Attributes:
        running_mean (Tensor): The mean of each feature, in float64. It starts at 0.
        running_var (Tensor): The biased variance of each feature, in float64. It starts at 1.
        running_count (Tensor): How many samples each feature has seen, in float64.
    """

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        until: float | None = None,
        momentum: float | None = None,
        max_abs: float = 1e20,
        device: Device = None,
    ) -> None:
        super().__init__()
        self._create_moments(
            to_shape(shape), None, device, until=until, momentum=momentum, max_abs=max_abs
        )

    def _create_moments(
        self,
        shape: tuple[int, ...],
        channel_dim: int | None,
        device: Device,
        **settings: float | None,
    ) -> None:
        statistics_shape = self._set_shape(shape, channel_dim)
        if channel_dim is not None:  # the count is of pixels, not images
            settings["until"] = scaled_until(settings["until"], self._inner * self._rows_per_sample)
        self._create_state(statistics_shape, device, **settings)

    def _set_shape(self, shape: tuple[int, ...], channel_dim: int | None) -> tuple[int, ...]:
        """Returns the shape of the statistics."""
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
        return statistics_shape

    def update(self, x: Numbers, mask: Numbers | None = None) -> None:
        """Add `x` to the statistics. It learns in eval mode too, but not when frozen.

        Args:
            x: One sample or a batch, shaped (..., *shape).
            mask: One flag per sample. Those whose flag is false are not learned from.
        """
        self._plan(LEARN, x, mask, None)(x, mask, None)

    def update_from_moments(self, mean: Numbers, var: Numbers, count: Numbers) -> None:
        """Add `count` samples of which only the `mean` and the biased variance `var` are known."""
        if not self._buffers:
            raise TypeError("Each entry has its own statistics. Call this on norm[key].")
        moments = _checked_statistics(self, {"mean": mean, "var": var, "count": count}, "use")
        absorb_moments(self, {**blank_buffers(self), **moments})

    def _sample(self) -> Sample:
        return Sample(self._shape, self._rows_per_sample, self._inner)

    def _normalize(self, x: Numbers, mask: Numbers | None, learn: bool) -> Tensor:
        work = LEARN | EMIT if learn else EMIT
        result: Tensor = self._plan(work, x, mask, None)(x, mask, None)
        return result

    def extra_repr(self) -> str:
        if not self._buffers:
            return ""
        channels = "" if self._channel_dim is None else f", channel_dim={self._channel_dim}"
        return f"shape={self._shape}{channels}"
