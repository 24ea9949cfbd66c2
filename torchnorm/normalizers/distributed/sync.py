"""Keeps normalizers in step across the ranks of `torch.distributed`, and safe from DDP."""

from __future__ import annotations  # some builds of torch have no ProcessGroup

import functools
import gc
import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchnorm._compat.torch_internals import COMPILED_INNER, DDP_IGNORE_LIST, DDP_IGNORE_MARK
from torchnorm.normalizers.base import Normalizer, learned_buffers, normalizers_in

_DISAGREEMENTS = (
    "The ranks' normalizers differ in kind, shape or momentum. Build the same ones on every rank.",
    "The ranks started from different statistics. Load the same checkpoint on every rank, with "
    "load_state_dict. Leave untied target networks, and copies that share another normalizer's "
    "buffers, out of the sync.",
)
ByName = dict[str, Tensor]
Model = TypeVar("Model", bound=nn.Module)


def sync(module: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Give every process the statistics of all processes' samples, each counted once.

    Every rank of the group must call it. Without a process group it does nothing. If the exchange
    fails, the statistics stay as they were.

    Args:
        module: A normalizer, or a module that holds some.
        group: The `torch.distributed` process group. None is the default group.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        return
    norms = normalizers_in(module)
    histories = [_shared_statistics(norm) for norm in norms]
    gather = functools.partial(_gather, group=group, device=_exchange_device(module, group))
    _require_agreement(norms, histories, gather)
    if not norms:
        return
    buffers = [b.flatten() for norm in norms for b in learned_buffers(norm).values()]
    everyone = gather(torch.cat([buffer.to(buffers[0].device) for buffer in buffers]))
    columns = iter(everyone.split([len(buffer) for buffer in buffers], dim=1))
    for norm, history in zip(norms, histories, strict=True):
        totals = {name: next(columns).reshape(-1, *history[name].shape) for name in history}
        norm._overwrite_learned(
            _pool_ranks(totals, history, forgets=bool(norm._read_setting("momentum")))
        )
        norm._sync_history.mark()


def _shared_statistics(norm: Normalizer) -> dict[str, Tensor]:
    """The statistics that all ranks already share.

    State that was copied into the buffers, as `distributed.checkpoint` does, counts as loaded just
    now. If the ranks have learned since, they differ, and get an error instead of a wrong count.
    """
    if norm._sync_history.is_overwritten():
        return {name: buffer.cpu().clone() for name, buffer in learned_buffers(norm).items()}
    return norm._sync_history.statistics()


def _exchange_device(module: nn.Module, group: dist.ProcessGroup | None) -> torch.device:
    """The CPU where the group can send from it, and otherwise the module's own accelerator."""
    # `get_backend` says "undefined" after a plain `init_process_group()`.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if bound := getattr(group or dist.group.WORLD, "bound_device_id", None):
        return bound
    devices = (tensor.device for tensor in (*module.buffers(), *module.parameters()))
    return next((device for device in devices if device.type in kinds), torch.device(kinds[0]))


def _gather(mine: Tensor, group: dist.ProcessGroup | None, device: torch.device) -> Tensor:
    """Every rank's vector, stacked on the CPU, where all ranks round alike."""
    mine = mine.to(device)
    everyone = mine.new_empty(dist.get_world_size(group), len(mine))
    dist.all_gather(list(everyone), mine, group)
    return everyone.cpu()


def _require_agreement(
    norms: list[Normalizer], histories: list[dict[str, Tensor]], gather: Callable[[Tensor], Tensor]
) -> None:
    """Compares short checksums first: exchanging buffers of different sizes would hang or abort."""
    kinds = [
        (list(learned_buffers(n)), n.running_count.shape, n._read_setting("momentum"))
        for n in norms
    ]
    shared = b"".join(t.numpy().tobytes() for history in histories for t in history.values())
    header = [_checksum(repr(kinds).encode()), _checksum(shared), is_broadcast_by_ddp(norms)]
    headers = gather(torch.tensor(header, device="cpu"))
    if headers[:, 2].any():
        raise RuntimeError(
            "DistributedDataParallel broadcasts these normalizers' buffers, which discards the "
            "samples of every rank but 0. Call torchnorm.prepare_ddp(model) before wrapping it."
        )
    for column, complaint in enumerate(_DISAGREEMENTS):
        if odd := (headers[:, column] != headers[0, column]).nonzero().flatten().tolist():
            raise RuntimeError(f"{complaint} Unlike rank 0: rank {', '.join(map(str, odd[:8]))}.")


def _checksum(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")


def _pool_ranks(totals: ByName, history: ByName, forgets: bool) -> ByName:
    """The statistics of all ranks together. `totals` have the ranks along their first dimension."""
    differences = [totals[name] != history[name] for name in totals if name != "skipped_count"]
    changed = torch.stack(differences).any(0)
    pooled = _percentiles(totals, history) if "running_low" in totals else {}
    pooled = pooled or _moments(totals, history, changed, forgets)
    if "running_peak" in totals:
        pooled["running_peak"] = totals["running_peak"].amax(0)
    pooled = {name: torch.where(changed.any(0), v, history[name]) for name, v in pooled.items()}
    skipped = history["skipped_count"]
    return {**pooled, "skipped_count": skipped + (totals["skipped_count"] - skipped).sum(0)}


def _moments(totals: ByName, history: ByName, changed: Tensor, forgets: bool) -> ByName:
    """Every rank's totals include the shared history, so all but one copy of it is subtracted.

    With momentum, each rank holds a decayed share of the history, and the ranks are averaged
    instead.
    """
    ranks = changed.sum(0, dtype=torch.float64)
    surplus = 0.0 if forgets else ranks - 1
    counts = totals["running_count"] * changed
    weights = torch.cat([counts, (-surplus * history["running_count"])[None]])
    means, variances = (
        torch.cat([totals[name], history[name][None]]) for name in ("running_mean", "running_var")
    )
    count = weights.sum(0)
    shares = weights / torch.where(count > 0, count, 1.0)
    # Distances from one rank's mean stay small where the means themselves are large.
    anchor = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = anchor + (shares * (means - anchor)).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0).clamp(min=0)
    count = count / ranks if forgets else count
    return {"running_mean": mean, "running_var": var, "running_count": count}


def _percentiles(totals: ByName, history: ByName) -> ByName:
    """Percentiles cannot be pooled exactly; each rank weighs as much as its new samples."""
    new = totals["running_count"] - history["running_count"]
    pooled = {n: (totals[n] * new).sum(0) / new.sum(0) for n in ("running_low", "running_high")}
    return {**pooled, "running_count": history["running_count"] + new.sum(0)}


def prepare_ddp(model: Model) -> Model:
    """Tell `DistributedDataParallel` to leave the normalizers in `model` alone, and return `model`.

    Call it before wrapping. Otherwise DDP copies rank 0's buffers over those of the other ranks,
    and their samples are lost. `sync` combines the ranks' statistics instead.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError("Call prepare_ddp(model) before DistributedDataParallel(model), not after.")
    names = _buffer_names(model)
    ignored = {*getattr(model, DDP_IGNORE_LIST, ()), *names}
    ignored |= {f"{COMPILED_INNER}.{name}" for name in names}  # in case it is compiled first
    for name in names:
        vars(model.get_buffer(name))[DDP_IGNORE_MARK] = True
    setattr(model, DDP_IGNORE_LIST, sorted(ignored))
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
    if not any(norm._sync_history.is_overwritten() for norm in norms):
        return False
    return any(
        set(_buffer_names(ddp.module, norms)) - set(ddp.parameters_to_ignore)
        for ddp in gc.get_objects()
        if issubclass(type(ddp), DistributedDataParallel) and "parameters_to_ignore" in vars(ddp)
    )
