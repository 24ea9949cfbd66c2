"""What every normalizer shares: float64 state that survives casts, copies and loads; freezing."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from torchnorm import settings as settings_codec
from torchnorm.inputs import is_compiling
from torchnorm.kernels import slots
from torchnorm.kernels.dispatch import is_readable
from torchnorm.kernels.versions import bump_versions

Self = TypeVar("Self", bound="Normalizer")

_NEVER_NEGATIVE = ("running_var", "running_count", "running_peak", "skipped_count")


class Normalizer(nn.Module):
    """The base of all normalizers. One for a dict has no buffers: its entries have them."""

    __jit_unused_properties__: ClassVar[list[str]] = [
        "eps",
        "clip",
        "gamma",
        "skipped",
        "is_frozen",
    ]
    _LEARNED: ClassVar[dict[str, float]]  # buffer names, with their values before any data

    running_count: Tensor
    skipped_count: Tensor
    settings: Tensor
    pause_depth: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()
        self._skips_loaded = 0.0
        self._history: dict[str, Tensor] | None = None  # what `sync` must not count again
        self._stamps: dict[str, tuple[Tensor, int]] = {}  # buffers and versions, as we left them
        self._wrappers: tuple[weakref.ref[Any], ...] = ()  # those that hand out our output
        self._home_pid = os.getpid()

    def _create_state(self, shape: tuple[int, ...], **settings: Any) -> None:
        values = settings_codec.initial(**settings)
        with torch.inference_mode(False):
            for name, value in self._LEARNED.items():
                self.register_buffer(name, torch.full(shape, value, dtype=torch.float64))
            self.register_buffer("settings", torch.tensor(values, dtype=torch.float64))
            # How many `frozen` contexts are open. It is never saved.
            self.register_buffer("pause_depth", torch.zeros((), dtype=torch.float64), False)
        self._stamp("settings")

    @property
    def skipped(self) -> Tensor:
        """How many NaN, infinite or too large values were kept out of the statistics."""
        return torch.stack([norm.skipped_count.sum() for norm in normalizers_in(self)]).sum()

    @property
    def is_frozen(self) -> bool:
        """Whether `freeze()` is in force."""
        return all(norm._setting("frozen") for norm in normalizers_in(self))

    def freeze(self: Self) -> Self:
        """Stop learning until `unfreeze()`. The flag is saved with the state."""
        self._configure(frozen=True)
        return self

    def unfreeze(self: Self) -> Self:
        self._configure(frozen=False)
        return self

    def reset(self) -> None:
        """Forget all data. Settings and `freeze()` stay."""
        for norm in normalizers_in(self):
            norm._overwrite(norm._blank())
            norm._warned.clear()
            norm._skips_loaded, norm._history = 0.0, None
            norm._stamp("settings")

    def _setting(self, name: str) -> Any:
        found = {settings_codec.decode(n.settings.tolist(), name) for n in normalizers_in(self)}
        if len(found) > 1:
            raise ValueError(f"The entries differ in {name}. Read it from norm[key].")
        return found.pop()

    def _configure(self, **settings: Any) -> None:
        values = settings_codec.encode(**settings)
        for norm in normalizers_in(self):
            with norm._own_write():
                for slot, value in values.items():
                    norm.settings[slot].fill_(value)

    def _stamp(self, name: str) -> None:
        buffer = self.get_buffer(name)
        self._stamps[name] = buffer, 0 if buffer.is_inference() else buffer._version

    def _is_written(self, name: str) -> bool:
        """Since the stamp. No kernel writes `settings`, so there it betrays a copy of all state."""
        buffer, version = self._stamps.get(name, (None, 0))
        if buffer is None or buffer is not self._buffers[name]:
            return True
        return not buffer.is_inference() and buffer._version != version

    @contextlib.contextmanager
    def _own_write(self) -> Iterator[None]:
        untouched = self._buffers and not is_compiling() and not self._is_written("settings")
        yield
        if untouched:
            self._stamp("settings")

    def _blank(self) -> dict[str, Tensor]:
        return {n: torch.full_like(self.get_buffer(n), v) for n, v in self._LEARNED.items()}

    def _overwrite(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.get_buffer(name).copy_(value)

    def _shared_history(self) -> dict[str, Tensor]:
        return {name: value.cpu() for name, value in (self._history or self._blank()).items()}

    def _mark_as_history(self) -> None:
        with torch.inference_mode(False):
            self._history = {name: self.get_buffer(name).clone() for name in self._LEARNED}
        self._stamp("settings")

    def _warn_about_skips(self) -> None:
        if not is_readable(self.skipped_count) or "skips" in self._warned:
            return
        if (skips := float(self.skipped_count.sum()) - self._skips_loaded) > 0:
            self._warned.add("skips")
            warnings.warn(
                f"{type(self).__name__} kept {skips:.0f} NaN, infinite or too large value(s) out "
                "of its statistics. Check the environment; `skipped` counts further ones.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _warn_if_blank(self) -> None:
        count = self._buffers["running_count"]
        assert count is not None
        # Reading a GPU's count is a host sync, so it is done only if nothing ever wrote to it.
        if is_readable(count) and "blank" not in self._warned:
            self._warned.add("blank")
            if (count.is_cpu or count._version == 0) and not count.any():
                warnings.warn(
                    f"{type(self).__name__}.observe() is in eval mode and has seen no data, so it "
                    "does not normalize. Load its state, or call train().",
                    stacklevel=3,
                )

    def _warn_if_applied_by_wrapper(self) -> None:
        if "twice" not in self._warned and any(wrapper() for wrapper in self._wrappers):
            self._warned.add("twice")
            warnings.warn(
                f"This {type(self).__name__} is applied by an environment wrapper and is called "
                "here too, so values may be normalized twice. Call it in one place, or give the "
                "wrapper collect_only=True.",
                stacklevel=3,
            )

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)`, but not `.half()` and its kin."""
        own = {id(buffer) for buffer in self._buffers.values()}

        def keep_float64(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            with torch.inference_mode(False):
                moved = fn(tensor)
                if moved.dtype != tensor.dtype:
                    moved = tensor.to(moved.device)
                moved = moved.contiguous()  # whatever memory format was asked for
                if tensor.is_meta and not moved.is_meta:
                    moved.zero_()  # `to_empty` leaves garbage, and no load fills `pause_depth`
                if moved is not tensor and tensor._version:
                    bump_versions((moved,))
            return moved

        with self._own_write():
            return super()._apply(keep_float64, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_stamps": {}, "_wrappers": ()}
        if self._buffers:
            self._warn_about_skips()
            state["_buffers"] = {**self._buffers, "pause_depth": torch.zeros_like(self.pause_depth)}
        state.pop("_compiled_call_impl", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._buffers:
            self._own_buffers()
            self._mark_as_history()

    def _own_buffers(self) -> None:
        """Replace adopted tensors that kernels or later in-place updates could not use."""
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

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._buffers:
            self._warn_about_skips()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        present = self._check_state(state_dict, prefix)
        if present and self._buffers:
            self._make_room(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if present and self._buffers:
            self._own_buffers()
            self._mark_as_history()
            self._warned.clear()
            if is_readable(self.skipped_count):
                self._skips_loaded = float(self.skipped_count.sum())

    def _make_room(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Reconcile, after the checks, entries whose size may differ from the saved one."""

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str) -> bool:
        """Refuse a damaged state before any of it is copied. False if there is none at all."""
        expected = {
            f"{prefix}{path}{'.' if path else ''}{name}": tensor
            for path, module in self.named_modules()
            for name, tensor in (*module._buffers.items(), *module._parameters.items())
            if tensor is not None and name not in module._non_persistent_buffers_set
        }
        given = {key for key in state_dict if key.startswith(prefix)}
        if not given & expected.keys():
            return False
        # Settings go first: another format version explains any other difference.
        for key in sorted(given | expected.keys(), key=lambda k: (not k.endswith("settings"), k)):
            try:
                if key not in given:
                    raise ValueError("it is missing, and half a state would be silently wrong")
                if key not in expected:
                    raise ValueError("this normalizer has no such entry. Is it of another kind?")
                check_entry(key.rpartition(".")[2], state_dict[key], expected[key].shape)
            except ValueError as error:
                raise RuntimeError(
                    f"Cannot load {key!r} into {type(self).__name__}: {error}"
                ) from None
        return True


def check_entry(name: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"expected a floating-point tensor, got {found}")
    readable = is_readable(value := value.detach())
    if name == "settings" and readable and value.numel():
        settings_codec.check_version(float(value.flatten()[slots.VERSION]))
    if value.ndim != 1 if name == "returns" else value.shape != shape:
        raise ValueError(
            f"expected shape {tuple(shape)}, got {tuple(value.shape)}. "
            "Was it saved for another environment?"
        )
    if not readable:
        return
    if not value.isfinite().all():
        raise ValueError("it holds NaN or infinity")
    if name in _NEVER_NEGATIVE and (value < 0).any():
        raise ValueError("it holds a negative value")
    if name == "quantiles" and not 0 <= value[0] < value[1] <= 1:
        raise ValueError("expected two rising values between 0 and 1")
    if name == "settings":
        settings_codec.check_loaded(value.tolist())


def normalizers_in(module: nn.Module) -> list[Normalizer]:
    """Each normalizer that has state of its own, once."""
    return [m for m in module.modules() if isinstance(m, Normalizer) and m._buffers]


@contextlib.contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """A context in which no normalizer inside `module` learns. Files saved in it load unfrozen."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"frozen() takes an nn.Module, got {type(module).__name__}.")
    norms = normalizers_in(module)
    for norm in norms:
        norm.pause_depth.add_(1)
    try:
        yield
    finally:
        for norm in norms:
            norm.pause_depth.sub_(1).clamp_(min=0)  # tensordict may have overwritten it
