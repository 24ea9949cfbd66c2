"""Normalizers for critics' targets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchnorm.kernels import slots, torch_backend
from torchnorm.kernels.memory import check_buffers
from torchnorm.normalizers.base import Normalizer
from torchnorm.normalizers.inputs import (
    Device,
    Numbers,
    is_compiling,
    output_dtype,
    read_flags,
    read_values,
)
from torchnorm.normalizers.stats import RunningMeanStd, centre_and_divisor
from torchnorm.spaces import to_shape


class ValueNorm(RunningMeanStd):
    """Normalizes a critic's targets as MAPPO does: `(x - mean) / max(std, min_std)`.

    Train the critic on `norm(returns)`, and read its output with `norm.inverse(value)`. The mean
    and variance are moving averages, corrected so that their starting values have no weight.

    Args:
        shape: The shape of one value. With the default, every element is a sample.
        momentum: How fast old batches are forgotten: 1 minus MAPPO's beta. A batch counts the same
            whatever its size. None averages over all samples instead.
        min_std: The smallest divisor.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.
        zero_nan: Output 0 where the input is NaN. By default NaN stays NaN.
        device: Where the statistics live. None is torch's default device.
    """

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        *,
        momentum: float | None = 1e-5,
        min_std: float = 0.1,
        max_abs: float = 1e20,
        zero_nan: bool = False,
        device: Device = None,
    ) -> None:
        Normalizer.__init__(self)
        self._create_moments(
            to_shape(shape),
            None,
            device,
            momentum=momentum,
            per_batch=momentum is not None,
            std_floor=min_std,
            max_abs=max_abs,
            zero_nan=zero_nan,
        )

    def forward(self, x: Numbers) -> Tensor:
        """Normalize `x` without learning from it. Gradients reach `x`."""
        return self._normalize(x, None, False)

    if TYPE_CHECKING:
        __call__ = forward

    def observe(self, x: Numbers, mask: Numbers | None = None) -> Tensor:
        """Learn from `x` unless in eval mode, then normalize it with the new statistics.

        Args:
            x: One sample or a batch, shaped (..., *shape).
            mask: One flag per sample. Those whose flag is false are not learned from.
        """
        if not self.training:
            self._alerts.warn_if_blank(self.running_count)
        return self._normalize(x, mask, self.training)

    def inverse(self, y: Numbers) -> Tensor:
        """Turn the critic's normalized output `y` back into a value in the returns' units."""
        return self._denormalize(y)


class PopArt(ValueNorm):
    """A `ValueNorm` that also rescales the critic's last layer whenever the statistics change.

    So `norm.inverse(norm.layer(features))` is the same before and after an update. The weights
    change in place: update before the forward pass whose gradient you take.

    Args:
        layer: The critic's last `nn.Linear`, with a bias, in float32 or float64. Each of its
            outputs has its own statistics.
        momentum: How fast old batches are forgotten, as in `ValueNorm`.
        min_std: The smallest divisor.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.
        zero_nan: Output 0 where the input is NaN. By default NaN stays NaN.
        device: Where the statistics live, and the layer is moved. None is the layer's device.
    """

    _has_rounded = False  # whether it has rescaled weights of less than float32

    def __init__(
        self,
        layer: nn.Linear,
        *,
        momentum: float | None = 3e-4,
        min_std: float = 1e-4,
        max_abs: float = 1e20,
        zero_nan: bool = False,
        device: Device = None,
    ) -> None:
        if not isinstance(layer, nn.Linear) or layer.bias is None:
            raise TypeError(f"PopArt needs the critic's last nn.Linear, with a bias; got {layer}.")
        _require_own_weights(layer)
        shape = () if layer.out_features == 1 else (layer.out_features,)
        super().__init__(
            shape,
            momentum=momentum,
            min_std=min_std,
            max_abs=max_abs,
            zero_nan=zero_nan,
            device=layer.weight.device if device is None else device,
        )
        self.layer = layer if device is None else layer.to(device)

    def update(self, x: Numbers, mask: Numbers | None = None) -> None:
        """Learn from `x`, or from its samples whose `mask` is true, and rescale the layer."""
        self._check_layer()
        before = self._mean_and_std()
        super().update(x, mask)
        self._keep_outputs(before)

    def observe(self, x: Numbers, mask: Numbers | None = None) -> Tensor:
        """Do `update` with `x` and `mask` unless in eval mode, then normalize `x`."""
        if not self.training:
            return super().observe(x, mask)
        self._check_layer()
        before = self._mean_and_std()
        result = super().observe(x, mask)
        self._keep_outputs(before)
        return result

    def _overwrite_learned(self, values: dict[str, Tensor]) -> None:
        before = self._mean_and_std()
        super()._overwrite_learned(values)
        self._keep_outputs(before)

    def _mean_and_std(self) -> tuple[Tensor, Tensor]:
        check_buffers(self._buffers)
        mean, std = centre_and_divisor(self)
        return mean.view(-1), std.view(-1)

    def _keep_outputs(self, before: tuple[Tensor, Tensor]) -> None:
        (old_mean, old_std), (mean, std) = before, self._mean_and_std()
        weight, bias = self.layer.weight, self.layer.bias
        if weight.is_meta:  # a model is materialized one module at a time
            return
        with torch.no_grad():
            rescaled = (weight.double() * (old_std / std)[:, None]).to(weight.dtype)
            shifted = (bias.double() * (old_std / std) + (old_mean - mean) / std).to(bias.dtype)
            rescaled, shifted = torch_backend.snapshot(rescaled, shifted[:, None].expand_as(weight))
            weight.copy_(rescaled)
            bias.copy_(shifted[:, 0])

    def _check_layer(self) -> None:
        _require_own_weights(self.layer)
        if self.layer.weight.element_size() < 4:
            self._has_rounded = True
            if not is_compiling():
                self._warn_about_rounding()

    def _warn_about_rounding(self) -> None:
        if self._has_rounded:
            self._alerts.given.warn(
                "rounding",
                f"PopArt cannot keep the outputs of a {self.layer.weight.dtype} layer: small "
                "rescalings are rounded away, and the values drift. Keep this layer in float32, "
                "with norm.layer.float(). Autocast does no such harm.",
                stacklevel=4,
            )

    def _save_to_state_dict(self, *args: object, **kwargs: object) -> None:
        self._warn_about_rounding()  # compiled code cannot warn
        super()._save_to_state_dict(*args, **kwargs)


def _require_own_weights(layer: nn.Linear) -> None:
    is_hooked = any(hasattr(layer, name) for name in ("weight_g", "weight_orig", "bias_orig"))
    if is_hooked or parametrize.is_parametrized(layer):
        raise TypeError(
            "PopArt cannot rescale a layer whose weights are computed anew at each call, as with "
            "weight_norm, spectral_norm or pruning. Leave the critic's last layer plain."
        )


class PercentileScale(Normalizer):
    """Scales returns by their range as DreamerV3 does: `x / max(min_scale, high - low)`.

    `low` and `high` are moving averages of two percentiles of each batch. Both start at 0.

    Args:
        percentiles: The lower and the upper percentile, from 0 to 100.
        momentum: The share of the way that each update moves them towards the batch's.
        min_scale: The smallest divisor, so that small returns are not blown up.
        max_abs: Values of a larger magnitude are left out of the statistics, as NaN and infinities
            are.
        zero_nan: Output 0 where the input is NaN. By default NaN stays NaN.
        device: Where the statistics live. None is torch's default device.
    """

    _LEARNED: ClassVar[dict[str, float]] = dict.fromkeys(
        ("running_low", "running_high", "running_count", "skipped_count"), 0.0
    )

    running_low: Tensor
    running_high: Tensor
    quantiles: Tensor

    def __init__(
        self,
        percentiles: tuple[float, float] = (5, 95),
        *,
        momentum: float = 0.01,
        min_scale: float = 1.0,
        max_abs: float = 1e20,
        zero_nan: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        if len(percentiles) != 2 or not 0 <= percentiles[0] < percentiles[1] <= 100:
            raise ValueError(f"percentiles must be two rising numbers in 0..100, got {percentiles}")
        if momentum is None:
            raise ValueError("momentum must be above 0 and at most 1: percentiles cannot be pooled")
        self._create_state(
            (), device, momentum=momentum, std_floor=min_scale, max_abs=max_abs, zero_nan=zero_nan
        )
        self._register_constant("quantiles", [float(p) / 100 for p in percentiles])

    def forward(self, x: Numbers) -> Tensor:
        """Scale `x` without learning from it. Gradients reach `x`."""
        values, out_dtype = self._read(x)
        scale, zero_nan = self._scale_and_zero_nan()
        scaled = values / scale
        return scaled.masked_fill(scaled.isnan() & (zero_nan > 0.5), 0.0).to(out_dtype)

    if TYPE_CHECKING:
        __call__ = forward

    def update(self, x: Numbers, mask: Numbers | None = None) -> None:
        """Learn from all elements of `x`, or those whose `mask` is true."""
        values = self._read(x, learns=True)[0].detach()
        good = values.abs() <= self.settings[slots.MAX_ABS]
        active = torch.ones_like(good)
        if mask is not None:
            active = read_flags(mask, values.shape, values.device, "mask").reshape(values.shape)
        if values.numel() == 0:
            return
        learning = torch_backend.is_learning(self.running_count, self.settings, self.pause_depth)
        usable = good & active & learning
        n = usable.sum()
        # Sorting the unusable values to the end keeps every shape independent of the data.
        ordered = torch.where(usable, values, torch.inf).flatten().sort().values
        place = self.quantiles * (n - 1).clamp(min=0)
        below, above = (ordered.gather(0, i.long()) for i in (place.floor(), place.ceil()))
        batch = below.lerp(above, place.frac())
        for i, buffer in enumerate((self.running_low, self.running_high)):
            moved = buffer.lerp(batch[i], self.settings[slots.MOMENTUM])
            torch_backend.store(buffer, torch.where(n > 0, moved, buffer))
        skips = (~good & active & learning).sum()
        torch_backend.store(self.running_count, self.running_count + n)
        torch_backend.store(self.skipped_count, self.skipped_count + skips)
        if values.is_cpu:
            self._alerts.warn_about_skips(self.skipped_count)

    def observe(self, x: Numbers, mask: Numbers | None = None) -> Tensor:
        """Do `update` with `x` and `mask` unless in eval mode, then scale `x`."""
        if self.training:
            self.update(x, mask)
        else:
            self._alerts.warn_if_blank(self.running_count)
        return self.forward(x)

    def inverse(self, y: Numbers) -> Tensor:
        """Turn scaled values `y` back into raw ones."""
        values, out_dtype = self._read(y)
        return (values * self._scale_and_zero_nan()[0]).to(out_dtype)

    def _figures(self, x: object) -> dict[str, Tensor]:
        figures = super()._figures(x) | {"low": self.running_low, "high": self.running_high}
        return figures if x is None else figures | {"clipped": self.settings.new_zeros(())}

    def _read(self, x: Numbers, learns: bool = False) -> tuple[Tensor, torch.dtype]:
        if not is_compiling():
            self._alerts.readings.check(self.running_high, learns)
        check_buffers(self._buffers)
        return read_values(x, self.settings.device).double(), output_dtype(x)

    def _scale_and_zero_nan(self) -> Sequence[Tensor]:
        least = self.settings[slots.STD_FLOOR].clamp(min=slots.SMALLEST_DIVISOR)
        scale = torch.maximum(self.running_high - self.running_low, least)
        return torch_backend.snapshot(scale, self.settings[slots.ZERO_NAN])
