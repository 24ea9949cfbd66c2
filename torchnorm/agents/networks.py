"""An agent's networks, stock or the user's, called so that one observation costs little."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torchnorm import options
from torchnorm._compat.torch_internals import call_is_only_forward
from torchnorm.fusing.chain import Chain
from torchnorm.fusing.layers import through_child
from torchnorm.normalizers.base import in_eval_mode
from torchnorm.normalizers.inputs import Observation, as_tensor, is_compiling
from torchnorm.spaces import Spec, assemble, pick

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "selu": nn.SELU,
    "celu": nn.CELU,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
}
_STOCK_LAYERS = {nn.Linear, nn.Sequential, *ACTIVATIONS.values()}


def activation_name(name: str, value: object) -> str:
    """The rule for an activation, which may be given as torch's class."""
    by_class = [text for text, kind in ACTIVATIONS.items() if value is kind]
    return str(options.one_of(*ACTIVATIONS)(name, by_class[0] if by_class else value))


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
    is_stock = kind in _STOCK_LAYERS or kind.__module__.startswith("torchnorm.")
    if not (is_stock and call_is_only_forward(module)):
        return module(x)
    if kind is nn.Linear and len(weights := own["_parameters"]) == 2:
        return linear(x, weights["weight"], weights["bias"])
    if kind is nn.Sequential:
        for layer in own["_modules"].values():
            x = call(layer, x)
        return x
    return torch.tanh(x) if kind is nn.Tanh else module.forward(x)


def like_weights(x: Tensor, layers: nn.Module) -> Tensor:
    """`x` on the device, and in the dtype, of the first layer."""
    first, compiling = next(iter(layers._modules.values())), is_compiling()
    assert first is not None
    weight = getattr(first, "weight", None) if compiling else first._parameters.get("weight")
    if weight is None:
        weight = next(layers.parameters())  # the slow way, which works for any layer
    # Compiled, `is_cpu` puts the weight into the graph a second time, which fails on torch 2.4.
    if not compiling and x.dtype is weight.dtype and x.is_cpu and weight.is_cpu:
        return x
    return x.to(weight.device, weight.dtype)


class Network(nn.Module):
    """An encoder and an MLP. It takes normalized observations."""

    def __init__(self, encoder: nn.Module, layers: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.layers = encoder, layers

    def forward(self, observation: Observation) -> Tensor:
        parts: dict[str, Any] = self._modules
        layers = parts["layers"]
        return call(layers, like_weights(call(parts["encoder"], observation), layers))

    def _extend_chain(self, chain: Chain) -> Chain:
        return through_child(self, "layers", through_child(self, "encoder", chain))

    def _scripted_forward(self, observation: Tensor) -> Tensor:
        return self.layers(self.encoder(observation))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]


class OwnNetworks(NamedTuple):
    """The user's modules, each None where the stock one is wanted."""

    actor: nn.Module | None
    critic: nn.Module | None
    encoder: nn.Module | None


def require_output(
    name: str, module: object, spec: Spec, width: int | None, actions: int = 0
) -> int:
    """Try a user's module on two observations, and return the width of its output."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name}= must be an nn.Module, got {type(module).__name__}.")
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    entries = (
        torch.zeros(2, *leaf.shape, dtype=torch.int64) + int(leaf.kind != "Box" and leaf.low[0])
        for _, leaf in spec.leaves()
    )
    inputs = [as_batch(assemble(spec, entries), spec, device)[0]]
    if actions:
        inputs.append(torch.zeros(2, actions, device=device))
    with torch.no_grad(), in_eval_mode(module):
        output = module(*inputs)
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2) or (
        width not in (None, output.shape[1])
    ):
        wanted = f"(2, {width or 'features'})"
        raise ValueError(f"For 2 observations, {name}= must give shape {wanted}, but gave {found}.")
    return output.shape[1]


def as_batch(observation: Observation, spec: Spec, device: torch.device) -> tuple[Any, torch.Size]:
    """What a user's network gets: one batch dimension, and Boxes as float32.

    The second result is the batch dimensions that the observation had.
    """
    entries = []
    for path, leaf in spec.leaves():
        entry = as_tensor(pick(observation, path), device)
        leading = entry.shape[: entry.ndim - len(leaf.shape)]
        entries.append((entry.float() if leaf.kind == "Box" else entry).reshape(-1, *leaf.shape))
    return assemble(spec, iter(entries)), leading
