"""From a rollout to advantages, and to minibatches of one size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils._pytree import tree_map


class Minibatch(NamedTuple):
    actor_input: Any
    critic_input: Any
    action: Tensor
    old_log_prob: Tensor
    old_value: Tensor
    target: Tensor
    advantage: Tensor  # standardized within the minibatch
    weight: Tensor  # 0 for rows that are not valid or only pad, and 1 on average


def advantages(
    rollout: TensorDict, value: Tensor, next_value: Tensor, steps: int, gamma: float, decay: float
) -> Tensor:
    """GAE. Only a truncated episode bootstraps from its last observation."""
    future = gamma * next_value * ~rollout["terminated"]
    advantage = ((rollout["reward"] + future - value) * rollout["valid"]).view(steps, -1)
    carry = (gamma * decay * ~rollout["ended"]).view_as(advantage)
    # A[t] += carry[t] * A[t + 1], in log(T) passes that each double the horizon covered.
    reach = 1
    while reach < steps:
        advantage[:-reach] += carry[:-reach] * advantage[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return advantage.flatten()


def minibatches(
    inputs: tuple[Any, Any], samples: TensorDict, count: int, generator: torch.Generator
) -> Iterator[Minibatch]:
    """One pass over `samples`, in a random order. `inputs` are the actor's and the critic's."""
    valid = samples["valid"]
    total, size = len(valid), -(-len(valid) // count)
    order = torch.randperm(total, generator=generator, device=valid.device)
    slots = torch.arange(count * size, device=valid.device).view(count, size)
    padded = (slots[:, :1] >= (total % count or count) * size) & (slots % size == size - 1)
    rows = order[(~padded).flatten().cumsum(0).view_as(slots) - 1]
    shuffled = samples[rows]
    counted = shuffled["valid"] & ~padded
    counts = counted.sum(1, keepdim=True)
    weight = counted * (size / counts.clamp(min=1).double()).float()
    advantage = _standardized(shuffled["advantage"], counted, counts)
    columns = [shuffled[name] for name in ("action", "log_prob", "value", "target")]
    for chosen, *values in zip(rows, *columns, advantage, weight, strict=True):
        actor_input = _select(inputs[0], chosen)
        critic_input = actor_input if inputs[1] is inputs[0] else _select(inputs[1], chosen)
        yield Minibatch(actor_input, critic_input, *values)


def _standardized(values: Tensor, counted: Tensor, counts: Tensor) -> Tensor:
    """Row by row. Values that don't count are set to the mean, where they add no spread."""
    mean = (values * counted).sum(1, keepdim=True) / counts.clamp(min=1)
    values = torch.where(counted, values, mean)
    std, mean = torch.std_mean(values, 1, keepdim=True)
    std = std * ((values.shape[1] - 1) / (counts - 1).clamp(min=1).double()).sqrt().float()
    return (values - mean) / (std + 1e-8)


def _select(observations: Any, rows: Tensor) -> Any:
    if isinstance(observations, Tensor):
        return observations.index_select(0, rows)
    return tree_map(lambda entry: entry.index_select(0, rows), observations)
