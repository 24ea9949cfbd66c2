"""Keeps DistributedDataParallel from overwriting the ranks' statistics."""

import gc
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchnorm.normalizer import Normalizer

Model = TypeVar("Model", bound=nn.Module)

_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"


def prepare_ddp(model: Model) -> Model:
    """Tell `DistributedDataParallel` to leave the normalizers in `model` alone, and return `model`.

    Call it before wrapping. Otherwise DDP copies rank 0's buffers over those of the other ranks,
    and their samples are lost. `sync` combines the ranks' statistics instead.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError("Call prepare_ddp(model) before DistributedDataParallel(model), not after.")
    names = _buffer_names(model)
    ignored = {*getattr(model, _IGNORE_LIST, ()), *names}
    ignored |= {f"_orig_mod.{name}" for name in names}  # in case it is compiled first
    for name in names:
        vars(model.get_buffer(name))["_ddp_ignored"] = True  # DDP's mixed precision reads this
    setattr(model, _IGNORE_LIST, sorted(ignored))
    return model


def _buffer_names(model: nn.Module, only: list[Normalizer] | None = None) -> list[str]:
    return [
        f"{path}.{name}" if path else name
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Normalizer) and (only is None or module in only)
        for name, _ in module.named_buffers(recurse=False)
    ]


def is_broadcast_by_ddp(norms: list[Normalizer]) -> bool:
    """Whether a DDP wrapper overwrites these normalizers' buffers.

    A module does not know its wrapper, so this searches all live objects. That is slow, so it is
    done only after something has overwritten the whole state, as a broadcast does.
    """
    if not any(norm.sync_history.is_overwritten() for norm in norms):
        return False
    return any(
        set(_buffer_names(ddp.module, norms)) - set(ddp.parameters_to_ignore)
        for ddp in gc.get_objects()
        if issubclass(type(ddp), DistributedDataParallel) and "parameters_to_ignore" in vars(ddp)
    )
