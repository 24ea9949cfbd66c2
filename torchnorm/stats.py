"""Running mean and variance."""

import math
from typing import Any, ClassVar, cast

from torch import Tensor

from torchnorm.inputs import as_tensor, output_dtype, read_values
from torchnorm.kernels import torch_backend
from torchnorm.kernels.dispatch import Binder, Binding, describe
from torchnorm.kernels.interface import EMIT, LEARN, Plan
from torchnorm.kernels.memory import check_buffers
from torchnorm.load_checks import check_entry
from torchnorm.normalizer import Normalizer, normalizers_in
from torchnorm.outputs import check_out_memory
from torchnorm.plans import SampleLayout, leading_shape, plan_observation
from torchnorm.settings import scaled_until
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
        return cast(float, self.read_setting("eps"))

    @eps.setter
    def eps(self, value: float) -> None:
        self.write_settings(eps=value)

    @property
    def clip(self) -> float | None:
        """The output's limit on both sides, or None. It can be set."""
        return cast(float | None, self.read_setting("clip"))

    @clip.setter
    def clip(self, value: float | None) -> None:
        self.write_settings(clip=value)

    def sample_layout(self) -> SampleLayout:
        """Internal."""
        return SampleLayout(())

    def merge(self, other: "Moments") -> None:
        """Add all samples that the normalizer `other` has seen. A frozen normalizer adds none."""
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
        check_buffers(self._buffers)
        check_buffers(other)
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
        self.overwrite_learned(self._checked_statistics(statistics, "set"))
        self.sync_history.mark()

    def _checked_statistics(self, statistics: dict[str, Any], verb: str) -> dict[str, Tensor]:
        checked = {}
        for short_name, given in statistics.items():
            name = f"running_{short_name}"
            shape = self.running_mean.shape
            value = as_tensor(given, self.settings.device).detach().double()
            checked[name] = value.reshape(()).expand(shape) if value.numel() == 1 else value
            try:
                check_entry(name, checked[name], shape)
            except ValueError as error:
                raise ValueError(f"Cannot {verb} {short_name}: {error}") from None
        return checked

    def _plan(self, work: int, x: Any, mask: Any, out: Any) -> Plan:
        """The function that runs this call. All checks are here, so an error changes nothing."""
        buffers, alerts = self._buffers, self.alerts  # a module's attributes are slow to reach
        binding = self._binder.bind(buffers, alerts)
        if not binding.is_pinned:
            return self._new_plan(binding, work, x, mask, out)
        if not work & LEARN:
            alerts.count_use(buffers)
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

    def _new_plan(self, binding: Binding, work: int, x: Any, mask: Any, out: Any) -> Plan:
        layout, owner = self.sample_layout(), type(self).__name__
        return plan_observation(binding, layout, owner, work, x, mask, out)

    def _denormalize(self, y: Any) -> Tensor:
        state = self._binder.bind(self._buffers, self.alerts).state
        values = read_values(y, state.device)
        leading_shape(values, self.sample_layout(), type(self).__name__)
        return torch_backend.denormalize(state, values).to(output_dtype(y))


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

    It only keeps statistics. `ObsNorm` also normalizes with them.

    Args:
        shape: The shape of one sample.
        until: Stop learning once this many samples have been seen. None never stops.
        momentum: How fast old samples are forgotten: the share of their weight that they lose at
            each update. None weighs all samples alike.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.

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
        if channel_dim is not None:  # the count is of pixels, not images
            settings["until"] = scaled_until(settings["until"], self._inner * self._rows_per_sample)
        self._create_state(statistics_shape, **settings)

    def update(self, x: Any, mask: Any = None) -> None:
        """Add `x` to the statistics. It learns in eval mode too, but not when frozen.

        Args:
            x: One sample or a batch, shaped (..., *shape).
            mask: One flag per sample. Those whose flag is false are not learned from.
        """
        self._plan(LEARN, x, mask, None)(x, mask, None)

    def update_from_moments(self, mean: Any, var: Any, count: Any) -> None:
        """Add `count` samples of which only the `mean` and the biased variance `var` are known."""
        if not self._buffers:
            raise TypeError("Each entry has its own statistics. Call this on norm[key].")
        moments = self._checked_statistics({"mean": mean, "var": var, "count": count}, "use")
        self.absorb_moments({**self.blank_buffers(), **moments})

    def sample_layout(self) -> SampleLayout:
        """Internal."""
        return SampleLayout(self._shape, self._rows_per_sample, self._inner)

    def check_batch(self, x: Any) -> None:
        """Internal. Raises where `update` would."""
        self._plan(LEARN, x, None, None)

    def _normalize(self, x: Any, mask: Any, learn: bool, out: Any = None) -> Tensor:
        work = LEARN | EMIT if learn else EMIT
        result: Tensor = self._plan(work, x, mask, out)(x, mask, out)
        return result

    def extra_repr(self) -> str:
        if not self._buffers:
            return ""
        channels = "" if self._channel_dim is None else f", channel_dim={self._channel_dim}"
        return f"shape={self._shape}{channels}"
