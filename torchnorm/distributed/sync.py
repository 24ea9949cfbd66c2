"""Keeps normalizers in step across the ranks of `torch.distributed`."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchnorm.distributed.ddp import is_broadcast_by_ddp
from torchnorm.distributed.pooling import pool_ranks
from torchnorm.normalizer import Normalizer, normalizers_in

_DISAGREEMENTS = (
    "The ranks' normalizers differ in kind, shape or momentum. Build the same ones on every rank.",
    "The ranks started from different statistics. Load the same checkpoint on every rank, with "
    "load_state_dict. Leave untied target networks, and copies that share another normalizer's "
    "buffers, out of the sync.",
)


def sync(module: nn.Module, group: Any = None) -> None:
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
    buffers = [b.flatten() for norm in norms for b in norm.learned_buffers().values()]
    everyone = gather(torch.cat([buffer.to(buffers[0].device) for buffer in buffers]))
    columns = iter(everyone.split([len(buffer) for buffer in buffers], dim=1))
    for norm, history in zip(norms, histories, strict=True):
        totals = {name: next(columns).reshape(-1, *history[name].shape) for name in history}
        norm.overwrite_learned(
            pool_ranks(totals, history, forgets=bool(norm.read_setting("momentum")))
        )
        norm.sync_history.mark()


def _shared_statistics(norm: Normalizer) -> dict[str, Tensor]:
    """The statistics that all ranks already share.

    State that was copied into the buffers, as `distributed.checkpoint` does, counts as loaded just
    now. If the ranks have learned since, they differ, and get an error instead of a wrong count.
    """
    if norm.sync_history.is_overwritten():
        return {name: buffer.cpu().clone() for name, buffer in norm.learned_buffers().items()}
    return norm.sync_history.statistics()


def _exchange_device(module: nn.Module, group: Any) -> torch.device:
    """The CPU where the group can send from it, and otherwise the module's own accelerator."""
    # `get_backend` says "undefined" after a plain `init_process_group()`.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if bound := getattr(group or dist.group.WORLD, "bound_device_id", None):
        return bound
    devices = (tensor.device for tensor in (*module.buffers(), *module.parameters()))
    return next((device for device in devices if device.type in kinds), torch.device(kinds[0]))


def _gather(mine: Tensor, group: Any, device: torch.device) -> Tensor:
    """Every rank's vector, stacked on the CPU, where all ranks round alike."""
    mine = mine.to(device)
    everyone = mine.new_empty(dist.get_world_size(group), len(mine))
    dist.all_gather(list(everyone), mine, group)
    return everyone.cpu()


def _require_agreement(
    norms: list[Normalizer], histories: list[dict[str, Tensor]], gather: Callable[[Tensor], Tensor]
) -> None:
    """Compares short checksums first: exchanging buffers of different sizes would hang or abort."""
    layout = [
        (list(n.learned_buffers()), n.running_count.shape, n.read_setting("momentum"))
        for n in norms
    ]
    shared = b"".join(t.numpy().tobytes() for history in histories for t in history.values())
    header = [_checksum(repr(layout).encode()), _checksum(shared), is_broadcast_by_ddp(norms)]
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
