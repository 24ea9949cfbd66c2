"""What every normalizer shares: float64 state that survives casts, copies and loads; freezing."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from torchnorm._compat.torch_internals import COMPILED_CALL, write_count
from torchnorm.kernels.torch_backend import store
from torchnorm.kernels.torch_internals import bump_versions, is_readable
from torchnorm.normalizers.alerts import Alerts
from torchnorm.normalizers.distributed.history import SharedHistory
from torchnorm.normalizers.inputs import Device, Observation, require_float64
from torchnorm.normalizers.links import Links
from torchnorm.normalizers.state import (
    check_state,
    decode_setting,
    encode_settings,
    initial_settings,
)

Self = TypeVar("Self", bound="Normalizer")


class Normalizer(nn.Module):
    """The base of all normalizers. One for a dict has a child per entry, and no buffers."""

    __jit_unused_properties__: ClassVar[list[str]] = [
        "eps",
        "clip",
        "gamma",
        "clear",
        "mean",
        "std",
        "skipped",
        "is_frozen",
    ]
    _LEARNED: ClassVar[dict[str, float]]  # buffer names, with their values before any data
    _NEEDS_STATISTICS: ClassVar[bool] = False  # whether trained weights depend on them

    running_count: Tensor
    skipped_count: Tensor
    settings: Tensor
    pause_depth: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._alerts = Alerts(type(self).__name__)
        self._links = Links()
        self._sync_history = SharedHistory(self)
        self._home_pid = os.getpid()
        self._constants: dict[str, Any] = {}  # to refill the buffers after `to_empty`

    def _create_state(self, shape: tuple[int, ...], device: Device, **settings: object) -> None:
        require_float64(torch.empty(0).device if device is None else torch.device(device))
        values = initial_settings(**settings)
        with torch.inference_mode(False):
            for name, value in self._LEARNED.items():
                self.register_buffer(
                    name, torch.full(shape, value, dtype=torch.float64, device=device)
                )
            self._register_constant("settings", values)
            # How many `frozen` contexts are open. It is never saved.
            self.register_buffer("pause_depth", self.settings.new_zeros(()), False)
        self._sync_history.stamp()

    def _register_constant(self, name: str, values: list[float]) -> None:
        """A buffer that data does not change."""
        self._constants[name] = values
        with torch.inference_mode(False):
            self.register_buffer(name, self.running_count.new_tensor(values))

    @property
    def skipped(self) -> Tensor:
        """How many NaN, infinite or too large values were kept out of the statistics."""
        return torch.stack([norm.skipped_count.sum() for norm in normalizers_in(self)]).sum()

    @property
    def is_frozen(self) -> bool:
        """Whether `freeze()` is in force."""
        return all(norm._read_setting("frozen") for norm in normalizers_in(self))

    def summary(self, x: Observation | None = None) -> dict[str, float]:
        """Describe the statistics as a flat dict of numbers, for a logger.

        It has `count`, `skipped`, and `mean` and `std` or, for several features, their extremes,
        such as `std_min`. A `PercentileScale` has `low` and `high` instead. An entry of a dict
        comes under its key, as in `velocity/count`.

        Args:
            x: Raw input. With it, `clipped` is the share of its values that reach the clip.
        """
        figures = self._figures(x)
        return dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))

    def _figures(self, x: Any) -> dict[str, Tensor]:
        """Gives the `summary` as tensors, so that a GPU need not wait."""
        return {"count": self.running_count.max(), "skipped": self.skipped_count.sum()}

    def freeze(self: Self) -> Self:
        """Stop learning until `unfreeze()`, and return this module. `state_dict` keeps the flag."""
        self._write_settings(frozen=True)
        return self

    def unfreeze(self: Self) -> Self:
        """Learn again after `freeze()`, and return this module."""
        self._write_settings(frozen=False)
        return self

    def reset(self) -> None:
        """Forget all data. The settings stay, and a frozen normalizer stays frozen."""
        for norm in normalizers_in(self):
            norm._overwrite_learned(blank_buffers(norm))
            norm._alerts.start_over(norm.skipped_count)
            norm._sync_history.restore(None)

    def reset_parameters(self) -> None:
        """Forget all data, and go back to the constructor's settings, or to its range."""
        for norm in normalizers_in(self):
            norm._fill_as_constructed()

    def _fill_as_constructed(self) -> None:
        for name, value in self._LEARNED.items():
            self.get_buffer(name).fill_(value)
        self.reset()
        with self._sync_history.own_write():
            for name, values in (self._constants or _default_constants(self)).items():
                self.get_buffer(name).copy_(torch.tensor(values, dtype=torch.float64, device="cpu"))

    def _read_setting(self, name: str) -> Any:
        """The names are those of `state.py`."""
        found = {decode_setting(n.settings.tolist(), name) for n in normalizers_in(self)}
        if len(found) > 1:
            raise ValueError(f"The entries differ in {name}. Read it from norm[key].")
        return found.pop()

    def _write_settings(self, **settings: object) -> None:
        """Changes these settings here and in every entry's normalizer."""
        values = encode_settings(**settings)
        for norm in normalizers_in(self):
            with norm._sync_history.own_write():
                for slot, value in values.items():
                    norm.settings[slot].fill_(value)

    def _overwrite_learned(self, values: dict[str, Tensor]) -> None:
        """In place and unchecked."""
        for name, value in values.items():
            store(self.get_buffer(name), value)

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)`, but stay float64 under casts. `to_empty` gives a blank state."""
        before = {id(buffer): buffer for buffer in self._buffers.values()}

        def keep_float64(tensor: Tensor) -> Tensor:
            if id(tensor) not in before:
                return fn(tensor)
            with torch.inference_mode(False):
                moved = fn(tensor)
                if moved.dtype != tensor.dtype:
                    moved = tensor.to(moved.device)
                moved = moved.contiguous()  # whatever memory format was asked for
                if moved is not tensor and write_count(tensor):
                    bump_versions((moved,))
            return moved

        if not before:
            return super()._apply(fn, recurse)
        require_float64(fn(self.settings.new_empty(0, dtype=torch.float32)).device)
        with self._sync_history.own_write():
            super()._apply(keep_float64, recurse)
        self._sync_history.follow_device()
        self._links.follow_buffers(self.settings)
        if id(self.settings) not in before and discards_values(fn):
            for buffer in self.buffers(recurse=False):
                buffer.zero_()
            self._fill_as_constructed()
        return self

    def __getstate__(self) -> dict[str, object]:
        """Plain data, under the attribute names of release 1.

        It must create no tensor: one that is sent to a spawned process has to outlive the pickling.
        """
        state = dict(self.__dict__)
        if self._buffers:
            self._alerts.check_at_save(self._buffers)
            state["_buffers"] = {**self._buffers, "pause_depth": None}
        for name in ("_alerts", "_links", "_sync_history", COMPILED_CALL):
            state.pop(name, None)
        return {
            **state,
            "_warned": set(self._alerts.given),
            "_skips_loaded": self._alerts.skips_loaded,
            "_was_passed_over": self._alerts.was_passed_over,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {k: v for k, v in state.items() if k not in ("_history", "_stamps", "_wrappers")}
        alerts = Alerts(type(self).__name__)
        alerts.given.update(state.pop("_warned"))
        alerts.skips_loaded = state.pop("_skips_loaded")
        alerts.was_passed_over = state.pop("_was_passed_over", False)
        unsaved = {"_alerts": alerts, "_links": Links(), "_sync_history": SharedHistory(self)}
        super().__setstate__(state | unsaved)
        if "_constants" not in state:
            self._constants = _constants_from_buffers(self)
        if self._buffers:
            self.pause_depth = self.settings.new_zeros(())
            self._make_buffers_writable()
            self._sync_history.mark()

    def _make_buffers_writable(self) -> None:
        """Copy any loaded buffer that the kernels could not update in place."""
        with torch.inference_mode(False):
            for name, buffer in self._buffers.items():
                assert buffer is not None
                if (
                    buffer.is_inference()
                    or buffer.requires_grad
                    or buffer.dtype != torch.float64
                    or not buffer.is_contiguous()
                ):
                    owned = torch.empty(buffer.shape, dtype=torch.float64, device=buffer.device)
                    self._buffers[name] = owned.copy_(buffer.detach())
            if self.pause_depth.is_meta:
                self.pause_depth = self.settings.new_zeros(())
            self.pause_depth = self.pause_depth.to(self.settings.device)
        self._links.follow_buffers(self.settings)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._buffers:
            self._alerts.check_at_save(self._buffers)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
        present = check_state(self, state_dict, prefix)
        if present and self._buffers:
            self._prepare_for_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if present and self._buffers:
            self._make_buffers_writable()
            self._sync_history.mark()
            self._alerts.start_over(self.skipped_count)
        elif self._buffers and self._NEEDS_STATISTICS and is_blank(self):
            self._alerts.was_passed_over = True

    def _prepare_for_load(self, state_dict: dict[str, object], prefix: str) -> None:
        """Gets a state that has been checked, just before it is copied into the buffers."""


def discards_values(conversion: Callable[[Tensor], Tensor]) -> bool:
    """Whether `conversion` is `to_empty`, the only one that takes a tensor off the meta device."""
    try:
        return not conversion(torch.empty(1, device="meta")).is_meta
    except (RuntimeError, TypeError):
        return False


def _constants_from_buffers(norm: Normalizer) -> dict[str, list[float]]:
    """Release 1's pickles lack the constructor's arguments, so use their present settings."""
    buffers = dict(norm.named_buffers(recurse=False))
    if not buffers or not is_readable(norm.settings):
        return {}
    constants = {n: b.tolist() for n, b in buffers.items() if n in ("settings", "quantiles")}
    for slot, value in encode_settings(frozen=False).items():
        constants["settings"][slot] = value
    return constants


def _default_constants(norm: Normalizer) -> dict[str, list[float]]:
    warnings.warn(
        f"This {type(norm).__name__} comes from a pickle without values, so its settings are "
        "lost, and defaults stand in. Load its state_dict, or build it again.",
        RuntimeWarning,
        stacklevel=4,
    )
    constants = {"settings": initial_settings(eps=1e-8, clip=10, max_abs=1e20, gamma=0.99)}
    return {**constants, "quantiles": [0.05, 0.95]} if hasattr(norm, "quantiles") else constants


def learned_buffers(norm: Normalizer) -> dict[str, Tensor]:
    """The buffers that data changes."""
    return {name: norm.get_buffer(name) for name in norm._LEARNED}


def blank_buffers(norm: Normalizer) -> dict[str, Tensor]:
    """What `learned_buffers` hold before any data."""
    return {name: torch.full_like(norm.get_buffer(name), v) for name, v in norm._LEARNED.items()}


def is_blank(module: nn.Module) -> bool:
    """Whether none of its normalizers has had data. A library's tiny starting count is none.

    This reads the statistics, and says False where they cannot be read.
    """
    return all(
        is_readable(norm.running_count)
        and bool(norm.running_count.max() < 1)
        and not norm.get_buffer("running_mean").any()
        for norm in normalizers_in(module)
    )


def normalizers_in(module: nn.Module) -> list[Normalizer]:
    """Each normalizer that has state of its own, once."""
    return [m for m in module.modules() if isinstance(m, Normalizer) and m._buffers]


@contextlib.contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its mode again, and whatever else its own `train` has set."""
    modes = [(layer, layer.training) for layer in module.modules()]
    # `act` may come here at every call, and torch's own `train` sets nothing but the mode.
    may_set_more = not all(_switches_as_torch_does(layer) for layer, _ in modes)
    before = [(layer, dict(vars(layer))) for layer, _ in modes] if may_set_more else []
    module.eval()
    changed = [
        (layer, name, value)
        for layer, attributes in before
        for name, value in attributes.items()
        if vars(layer).get(name) is not value
    ]
    try:
        yield
    finally:
        for layer, name, value in changed:
            setattr(layer, name, value)
        for layer, mode in modes:
            layer.training = mode


def _switches_as_torch_does(layer: nn.Module) -> bool:
    kind, own = type(layer), vars(layer)
    is_inherited = kind.train is nn.Module.train and kind.eval is nn.Module.eval
    return is_inherited and "train" not in own and "eval" not in own


@contextlib.contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """A context in which no normalizer inside `module` learns, as for an evaluation.

    Unlike `freeze()`, it is not saved: a file written inside the context loads as it would have
    outside.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"frozen() takes an nn.Module, got {type(module).__name__}.")
    norms = normalizers_in(module)
    for norm in norms:
        store(norm.pause_depth, norm.pause_depth + 1)
    try:
        yield
    finally:
        for norm in norms:
            # tensordict may have overwritten it with 0 meanwhile.
            store(norm.pause_depth, (norm.pause_depth - 1).clamp(min=0))
