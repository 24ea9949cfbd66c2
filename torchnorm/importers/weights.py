"""Another library's weights, taken layer by layer."""

import re
from typing import NamedTuple

from torch import Tensor

ByName = dict[str, Tensor]


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Cell(NamedTuple):
    """One layer of an LSTM or a GRU."""

    from_input: Layer
    from_state: Layer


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

    def take_cells(self, prefix: str) -> list[Cell]:
        """The layers of the `nn.LSTM` or `nn.GRU` that is named `prefix`, if there is one."""
        cells: list[Cell] = []
        while f"{prefix}.weight_ih_l{len(cells)}" in self._left:
            layers = []
            for end in f"ih_l{len(cells)}", f"hh_l{len(cells)}":
                weight = self.take(f"{prefix}.weight_{end}")
                zeros = weight.new_zeros(len(weight))  # for one that was built with bias=False
                layers.append(Layer(weight, self._left.pop(f"{prefix}.bias_{end}", zeros)))
            cells.append(Cell(*layers))
        return cells

    def discard(self, *prefixes: str) -> None:
        """Passes over networks that do not act."""
        starts = tuple(f"{prefix}." for prefix in prefixes)
        self._left = {key: value for key, value in self._left.items() if not key.startswith(starts)}

    def require_all_used(self) -> None:
        if self._left:
            raise ValueError(f"it has weights that no stock policy has: {next(iter(self._left))}.")


def mlp_state(name: str, layers: list[Layer]) -> ByName:
    """Named as in our `nn.Sequential`, where an activation lies between every two layers."""
    places = {f"{name}.{2 * i}": layer._asdict() for i, layer in enumerate(layers)}
    return {f"{at}.{part}": value for at, layer in places.items() for part, value in layer.items()}


def hidden_sizes(layers: list[Layer]) -> list[int]:
    return [len(layer.bias) for layer in layers[:-1]]


class Recurrent(NamedTuple):
    """The layers of a recurrent actor, in the order in which they run."""

    before: list[Layer]
    cells: list[Cell]
    layer_norm: Layer | None
    after: list[Layer]

    @property
    def first_layer(self) -> Layer:
        return self.before[0] if self.before else self.cells[0].from_input

    def options(self) -> dict[str, object]:
        """Gives the arguments of a `RecurrentAgent` that the shapes decide."""
        gates, size = self.cells[0].from_state.weight.shape
        if not self.after or gates not in (3 * size, 4 * size):
            raise ValueError("its recurrent network is no LSTM or GRU with linear layers after it.")
        return {
            "rnn_type": "lstm" if gates == 4 * size else "gru",
            "rnn_size": size,
            "rnn_layers": len(self.cells),
            "sizes_before": [len(layer.bias) for layer in self.before],
            "layer_norm": self.layer_norm is not None,
            "hidden_sizes": hidden_sizes(self.after),
        }

    def state(self) -> ByName:
        """Gives the weights under the agent's names."""
        state = mlp_state("actor.before", self.before) | mlp_state("actor.layers", self.after)
        layers = {} if self.layer_norm is None else {"layer_norm": self.layer_norm}
        for i, cell in enumerate(self.cells):
            layers |= {f"cells.{i}.{name}": layer for name, layer in cell._asdict().items()}
        for name, layer in layers.items():
            state |= {f"actor.{name}.{part}": value for part, value in layer._asdict().items()}
        return state
