"""Deals a rollout out into minibatches of one size, so that one graph fits them all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm.held import mapped


class Samples(NamedTuple):
    """With a row for each step of the rollout."""

    actor_input: Any
    critic_input: Any  # None if it is the actor's
    action: Tensor
    log_prob: Tensor
    value: Tensor
    target: Tensor
    advantage: Tensor
    valid: Tensor


class Epoch(NamedTuple):
    """One pass over the samples. Each tensor has a row for each minibatch."""

    rows: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    target: Tensor
    advantage: Tensor
    weight: Tensor


class Minibatch(NamedTuple):
    actor_input: Any
    critic_input: Any
    action: Tensor
    old_log_prob: Tensor
    old_value: Tensor
    target: Tensor
    advantage: Tensor  # standardized within the minibatch
    weight: Tensor  # 0 for rows that are not valid or only pad, and 1 on average


def split_epoch(samples: Samples, order: Tensor, count: int) -> Epoch:
    """Splits the samples into `count` minibatches. The last ones may be padded by a row."""
    total, size = len(order), -(-len(order) // count)
    whole = total % count or count
    batch = torch.arange(count, device=order.device)[:, None]
    place = torch.arange(size, device=order.device)
    padded = (batch >= whole) & (place == size - 1)
    rows = order[batch * size + place - (batch - whole).clamp(min=0) - padded.long()]
    counted = samples.valid[rows] & ~padded
    counts = counted.sum(1, keepdim=True)
    return Epoch(
        rows,
        samples.action[rows],
        samples.log_prob[rows],
        samples.value[rows],
        samples.target[rows],
        _standardized(samples.advantage[rows], counted, counts),
        counted * (size / counts.clamp(min=1).double()).float(),
    )


def minibatch(samples: Samples, epoch: Epoch, turn: int | Tensor) -> Minibatch:
    """Gives the minibatch number `turn`. A graph needs that as a tensor of one element."""
    if isinstance(turn, int):
        rows, *columns = (table[turn] for table in epoch)
    else:
        rows, *columns = [table.index_select(0, turn)[0] for table in epoch]
    actor, critic = (
        mapped(lambda entry: entry.index_select(0, rows), inputs)
        for inputs in (samples.actor_input, samples.critic_input)
    )
    return Minibatch(actor, actor if critic is None else critic, *columns)


def _standardized(values: Tensor, counted: Tensor, counts: Tensor) -> Tensor:
    """Standardizes each row. Values that do not count are set to the mean, and add no spread."""
    mean = (values * counted).sum(1, keepdim=True) / counts.clamp(min=1)
    values = torch.where(counted, values, mean)
    std, mean = torch.std_mean(values, 1, keepdim=True)
    std = std * ((values.shape[1] - 1) / (counts - 1).clamp(min=1).double()).sqrt().float()
    return (values - mean) / (std + 1e-8)
