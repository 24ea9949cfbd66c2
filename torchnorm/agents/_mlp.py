"""A stack of linear layers, which on one observation costs little more than its arithmetic."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

from torchnorm.inputs import is_compiling

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
_STOCK_LAYERS = {nn.Linear, nn.Sequential, *ACTIVATIONS.values()}


def activation_name(activation: Any) -> str:
    for name, kind in ACTIVATIONS.items():
        if activation in (name, kind):
            return name
    raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")


def mlp(inputs: int, hidden: Sequence[int], outputs: int, activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *hidden, outputs]):
        layers += [nn.Linear(before, after), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def call(module: Any, x: Any) -> Any:
    """`module(x)`. For a stock layer that has no hooks, without torch's overhead."""
    if is_compiling():
        return module(x)
    own, kind = module.__dict__, type(module)
    if (
        not (kind in _STOCK_LAYERS or kind.__module__.startswith("torchnorm."))
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "_compiled_call_impl" in own
    ):
        return module(x)
    if kind is nn.Linear and len(weights := own["_parameters"]) == 2:
        return linear(x, weights["weight"], weights["bias"])
    if kind is nn.Sequential:
        for layer in own["_modules"].values():
            x = call(layer, x)
        return x
    return torch.tanh(x) if kind is nn.Tanh else module.forward(x)


def like_weights(x: Tensor, layers: Any) -> Tensor:
    """`x` on the device, and in the dtype, of the first layer."""
    first, compiling = next(iter(layers._modules.values())), is_compiling()
    weight = getattr(first, "weight", None) if compiling else first._parameters.get("weight")
    if weight is None:
        weight = next(layers.parameters())  # the slow way, which works for any layer
    # Compiled, `is_cpu` puts the weight into the graph a second time, which fails on torch 2.4.
    if not compiling and x.dtype is weight.dtype and x.is_cpu and weight.is_cpu:
        return x
    return x.to(weight.device, weight.dtype)
