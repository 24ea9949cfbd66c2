"""Another library's weights, taken layer by layer."""

import re
from typing import NamedTuple

from torch import Tensor

ByName = dict[str, Tensor]


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Weights:
    """Weights by name. Each is removed when it is used, so that unknown ones are noticed."""

    def __init__(self, state: ByName) -> None:
        self._left = dict(state)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has(self, prefix: str) -> bool:
        return any(key.startswith(f"{prefix}.") for key in self._left)

    def take(self, name: str) -> Tensor:
        if name not in self._left:
            raise ValueError(f"it lacks the weights {name}.")
        return self._left.pop(name)

    def take_layers(self, prefix: str) -> list[Layer]:
        """The linear layer, or the sequence of them, that is named `prefix`."""
        pattern = re.compile(re.escape(prefix) + r"(\.\d+)?\.weight")
        names = [key.removesuffix(".weight") for key in self._left if pattern.fullmatch(key)]
        return [
            Layer(self.take(f"{name}.weight"), self.take(f"{name}.bias"))
            for name in sorted(names, key=lambda name: (len(name), name))
        ]

    def require_all_used(self) -> None:
        if self._left:
            raise ValueError(f"it has weights that no stock policy has: {next(iter(self._left))}.")


def mlp_state(name: str, layers: list[Layer]) -> ByName:
    """Named as in our `nn.Sequential`, where an activation lies between every two layers."""
    places = {f"{name}.{2 * i}": layer._asdict() for i, layer in enumerate(layers)}
    return {f"{at}.{part}": value for at, layer in places.items() for part, value in layer.items()}


def hidden_sizes(layers: list[Layer]) -> list[int]:
    return [len(layer.bias) for layer in layers[:-1]]
