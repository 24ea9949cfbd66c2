"""Turns a copy of a module into what is deployed: float32 constants, and nothing of training."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchnorm._compat.torch_internals import uncompiled
from torchnorm.kernels import torch_backend
from torchnorm.normalizers.base import Normalizer, is_blank, normalizers_in
from torchnorm.normalizers.inputs import Numbers, Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.state import decode_setting
from torchnorm.normalizers.stats import RunningMeanStd, constant_features, resolution
from torchnorm.normalizers.value import ValueNorm
from torchnorm.spaces import pick, with_entries

_ROUNDING_IN_16_BITS = 2**-10


def held_constant(norm: RunningMeanStd) -> Tensor:
    """Flags the features that have only ever had one value, other than 0.

    They are divided by almost nothing, which would magnify any rounding of theirs.
    """
    mean, var, count = norm.running_mean, norm.running_var, norm.running_count
    if mean.shape != norm._sample().shape:  # an image, with statistics per channel
        return torch.zeros((), dtype=torch.bool)
    # With a large count, the variance of a library's prior is too small to matter.
    has_only_prior = constant_features(norm) & (var.sqrt() > resolution(mean)) & (count > 1e4)
    return ((var.sqrt() <= 1e-12 * mean.abs()) | has_only_prior) & (count > 1) & (mean != 0)


def round_constant_features(module: nn.Module) -> None:
    """Gives them the mean that their float32 input will have, so that they come out as 0."""
    for norm in normalizers_in(module):
        if isinstance(norm, ObsNorm) and (is_held := held_constant(norm)).any():
            mean = norm.running_mean
            norm._overwrite_learned({"running_mean": mean.float().double().where(is_held, mean)})


class _Baked(RunningMeanStd):
    """A normalizer as float32 constants. The mean is the sum of two, to keep its precision."""

    table: Tensor
    dead_zone: Tensor  # around a constant feature's value, which a converter may round further
    is_blank = has_dead_zone = False

    def take_constants(self) -> None:
        spread = torch_backend.divisor(self.running_var, self.settings)
        table = torch_backend.coefficients(self.running_mean, spread, torch.float32)
        self.register_buffer("table", table)
        self._settings = self.settings.tolist()
        self.is_blank = is_blank(self)
        if isinstance(self, ObsNorm) and (is_held := held_constant(self)).any():
            self.register_buffer("dead_zone", table[0].abs() * is_held * _ROUNDING_IN_16_BITS)
            self.has_dead_zone = True

    def _read_setting(self, name: str) -> Any:
        leaf: Any = next(norm for norm in self.modules() if hasattr(norm, "_settings"))
        return decode_setting(leaf._settings, name)

    def _mean_and_divisor(self) -> tuple[Any, Any]:
        if "table" not in self._buffers:  # a dict's
            return super()._mean_and_divisor()
        return self.table[0] + self.table[1], self.table[2].reciprocal()

    def normalize(self, x: Tensor) -> Tensor:
        if self.has_dead_zone:
            x, mean = x.float(), self.table[0]
            x = torch.where((x - mean).abs() < self.dead_zone, mean, x)
        limits = self.clip, self._read_setting("zero_nan")
        return torch_backend.apply_constants(x, self.table, self._sample().inner, *limits)

    def inverse(self, y: Any) -> Any:
        return torch_backend.undo_constants(y, self.table, self._sample().inner)

    def update(self, x: object, mask: Numbers | None = None) -> None:
        pass

    _save_to_state_dict = nn.Module._save_to_state_dict  # there are no statistics left to check


class _BakedObsNorm(_Baked, ObsNorm):
    def normalize(self, x: Any) -> Any:
        if not (keys := self._entry_keys()):
            return super().normalize(x)
        entries = {key: cast(_Baked, self[key]).normalize(pick(x, (key,))) for key in keys}
        return with_entries(x, entries, self._order)

    def inverse(self, y: object) -> Any:
        if not (keys := self._entry_keys()):
            return super().inverse(y)
        entries = {key: self[key].inverse(pick(y, (key,))) for key in keys}
        return with_entries(y, entries, self._order)

    def forward(self, x: object, *, out: Observation | None = None) -> Any:
        if out is not None:
            raise TypeError(
                "An exported file keeps no tensor between calls. Call the ObsNorm without out=."
            )
        return self.normalize(x)

    def observe(
        self, x: object, mask: Numbers | None = None, *, out: Observation | None = None
    ) -> Any:
        return _BakedObsNorm.forward(self, x, out=out)


class _BakedValueNorm(_Baked, ValueNorm):
    def forward(self, x: Any) -> Tensor:
        return self.normalize(x)

    def observe(self, x: Any, mask: Numbers | None = None) -> Tensor:
        return self.normalize(x)


def bake(module: nn.Module) -> nn.Module:
    """Turns the normalizers in `module` into constants, in place.

    A user's subclass keeps its own methods, and its `super().forward` reaches the baked one.
    """
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = bake(uncompiled(child))
    for stock, baked in ((ObsNorm, _BakedObsNorm), (ValueNorm, _BakedValueNorm)):
        if isinstance(module, stock) and not isinstance(module, _Baked):
            own = type(module)
            module.__class__ = baked if own is stock else type(own.__name__, (own, baked), {})
            if isinstance(module, _Baked) and hasattr(module, "settings"):
                module.take_constants()
    return module


class _TensorsInUse(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._note((args, kwargs))
        return func(*args, **(kwargs or {}))

    def _note(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.ids.add(id(value))
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._note(item)

    def has_any_of(self, module: nn.Module) -> bool:
        return any(id(tensor) in self.ids for tensor in (*module.parameters(), *module.buffers()))


def drop_unused(module: nn.Module, observation: Observation) -> None:
    """Removes the tensors that acting never uses, such as critics'. Warns of blank statistics."""
    with _TensorsInUse() as in_use:
        module(observation)
    for part in list(module.modules()):
        for name, child in part._modules.items():
            if isinstance(child, Normalizer) and not in_use.has_any_of(child):
                part._modules[name] = nn.Module()  # torch 2.4 cannot export a child of None
    for part in module.modules():
        if isinstance(part, _Baked) or not isinstance(part, Normalizer):
            for tensors_by_name in (part._parameters, part._buffers):
                for name, tensor in tensors_by_name.items():
                    if id(tensor) not in in_use.ids:
                        tensors_by_name[name] = None
    if any(isinstance(part, _BakedObsNorm) and part.is_blank for part in module.modules()):
        warnings.warn(
            "The ObsNorm has seen no data, so the export will not normalize.", stacklevel=3
        )


def normalizes(baked: nn.Module) -> bool:
    leaves = (part for part in baked.modules() if isinstance(part, _BakedObsNorm))
    return any(hasattr(leaf, "table") and not leaf.is_blank for leaf in leaves)
