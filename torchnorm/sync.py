"""Keeps normalizers in step across the ranks of `torch.distributed`."""

import gc
import hashlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchnorm.normalizer import Normalizer, normalizers_in
from torchnorm.pooling import pool_ranks

Model = TypeVar("Model", bound=nn.Module)

_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
_DISAGREEMENTS = (
    "The ranks' normalizers differ in kind, shape or momentum. Build the same ones on every rank.",
    "The ranks started from different statistics. Load the same checkpoint on every rank, with "
    "load_state_dict, and leave twins and target networks out of the sync.",
)


def prepare_ddp(model: Model) -> Model:
    """Call before wrapping `model` in DDP, whose broadcasts would discard ranks' samples."""
    if isinstance(model, DistributedDataParallel):
        raise TypeError("Call prepare_ddp(model) before DistributedDataParallel(model), not after.")
    names = _buffer_names(model)
    ignored = {*getattr(model, _IGNORE_LIST, ()), *names}
    ignored |= {f"_orig_mod.{name}" for name in names}  # in case it is compiled first
    for name in names:
        vars(model.get_buffer(name))["_ddp_ignored"] = True  # DDP's mixed precision reads this
    setattr(model, _IGNORE_LIST, sorted(ignored))
    return model


def sync(module: nn.Module, group: Any = None) -> None:
    """Give every rank the statistics of all ranks' samples, each counted once.

    Every rank of `group` must call it. Without a process group it does nothing. Nothing is
    written until the exchange has succeeded.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        return
    norms = normalizers_in(module)
    histories = [_history(norm) for norm in norms]
    _agree(norms, histories, group)
    if not norms:
        return
    buffers = [norm.get_buffer(name).flatten() for norm in norms for name in norm._LEARNED]
    everyone = _gather(torch.cat([buffer.to(buffers[0].device) for buffer in buffers]), group)
    columns = iter(everyone.split([len(buffer) for buffer in buffers], dim=1))
    for norm, history in zip(norms, histories, strict=True):
        totals = {name: next(columns).reshape(-1, *history[name].shape) for name in norm._LEARNED}
        norm._overwrite(pool_ranks(totals, history, forgets=bool(norm._setting("momentum"))))
        norm._mark_as_history()


def _history(norm: Normalizer) -> dict[str, Tensor]:
    """A state that was copied in, as `distributed.checkpoint` does, counts as loaded just now.

    If ranks have learned since, they differ, and get an error instead of a wrong count.
    """
    if norm._is_written("settings"):
        return {name: norm.get_buffer(name).cpu().clone() for name in norm._LEARNED}
    return norm._shared_history()


def _gather(mine: Tensor, group: Any) -> Tensor:
    """Every rank's vector, stacked on the CPU, where all ranks round alike."""
    backend = dist.get_backend(group)
    mine = mine.cuda() if "nccl" in backend and "gloo" not in backend else mine.cpu()
    everyone = mine.new_empty(dist.get_world_size(group), len(mine))
    dist.all_gather(list(everyone), mine, group)
    return everyone.cpu()


def _agree(norms: list[Normalizer], histories: list[dict[str, Tensor]], group: Any) -> None:
    """A header of fixed size goes first, since payloads of different sizes would hang or abort."""
    layout = [(list(n._LEARNED), n.running_count.shape, n._setting("momentum")) for n in norms]
    shared = b"".join(t.numpy().tobytes() for history in histories for t in history.values())
    header = [_digest(repr(layout).encode()), _digest(shared), _is_broadcast_by_ddp(norms)]
    headers = _gather(torch.tensor(header, device="cpu"), group)
    if headers[:, 2].any():
        raise RuntimeError(
            "DistributedDataParallel broadcasts these normalizers' buffers, which discards the "
            "samples of every rank but 0. Call torchnorm.prepare_ddp(model) before wrapping it."
        )
    for column, complaint in enumerate(_DISAGREEMENTS):
        if odd := (headers[:, column] != headers[0, column]).nonzero().flatten().tolist():
            raise RuntimeError(f"{complaint} Unlike rank 0: rank {', '.join(map(str, odd[:8]))}.")


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")


def _buffer_names(model: nn.Module, only: list[Normalizer] | None = None) -> list[str]:
    return [
        f"{path}.{name}" if path else name
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Normalizer) and (only is None or module in only)
        for name in module._buffers
    ]


def _is_broadcast_by_ddp(norms: list[Normalizer]) -> bool:
    """A module doesn't know its wrapper, so this searches the heap.

    That is slow, and so it is done only at first, and after a write that may be a broadcast.
    """
    if not any(norm._is_written("pause_depth") for norm in norms):
        return False
    overwritten = any(norm._is_written("settings") for norm in norms)
    for ddp in gc.get_objects():
        if issubclass(type(ddp), DistributedDataParallel) and "parameters_to_ignore" in vars(ddp):
            exposed = set(_buffer_names(ddp.module, norms)) - set(ddp.parameters_to_ignore)
            if exposed and (overwritten or getattr(ddp, "broadcast_buffers", True)):
                return True
    for norm in norms:
        norm._stamp("pause_depth")
    return False
