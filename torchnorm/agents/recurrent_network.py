"""An LSTM or a GRU between two MLPs, one step at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.agents.networks import mlp
from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.fusing.layers import through, through_child
from torchnorm.kernels.interface import unfit_state
from torchnorm.kernels.program import Op
from torchnorm.normalizers.inputs import Observation


class Cell(nn.Module):
    """One layer of torch's LSTM or GRU, in plain operations that every runtime has."""

    def __init__(self, rnn_type: str, inputs: int, size: int) -> None:
        super().__init__()
        self.is_lstm = rnn_type == "lstm"
        gates = size * (4 if self.is_lstm else 3)
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(size, gates)

    def forward(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        """The state is h, and for an LSTM also c."""
        x, hidden = self.from_input(x), self.from_state(state[0])
        if self.is_lstm:
            input_gate, forget_gate, candidate, output_gate = _parts(x + hidden, 4)
            c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
            return [output_gate.sigmoid() * c.tanh(), c]
        reset_gate, update_gate, _ = _parts((x + hidden).sigmoid(), 3)
        candidate = (_parts(x, 3)[2] + reset_gate * _parts(hidden, 3)[2]).tanh()
        return [candidate + update_gate * (state[0] - candidate)]

    def _extend_chain(self, chain: Chain) -> Chain:
        chain, read = through_child(self, "from_input", chain), chain.reader.attribute
        layer = read(self, "from_state")
        with chain.reader.calling(layer):
            if type(layer) is not nn.Linear:
                raise CannotFuse("it is not a plain Linear")
            op = Op.LSTM if read(self, "is_lstm") else Op.GRU
            return chain.cell(op, read(layer, "weight"), read(layer, "bias"))


def _parts(x: Tensor, count: int) -> list[Tensor]:
    """Splits the last dimension evenly. Slices need a lower version of ONNX than `chunk` does."""
    size = int(x.shape[-1]) // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


class RecurrentNetwork(nn.Module):
    """Takes normalized observations and a state, and gives outputs and the next state.

    A row's state is one vector, with each layer's h and then, for an LSTM, that layer's c.
    """

    def __init__(
        self, encoder: nn.Module, width: int, outputs: int, chosen: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.concat_input, self.concat_output = chosen["concat_input"], chosen["concat_output"]
        size, before, activation = chosen["rnn_size"], chosen["sizes_before"], chosen["activation"]
        if self.concat_input and not before:
            raise ValueError("concat_input= is for an RNN that follows layers. Give sizes_before=.")
        # Layers, h and c or only h, and the size of each.
        self.state_shape = chosen["rnn_layers"], 2 if chosen["rnn_type"] == "lstm" else 1, size
        self.state_size = self.state_shape[0] * self.state_shape[1] * size
        self.encoder = encoder
        self.before = nn.Sequential(*list(mlp(width, before, 1, activation))[:-1])
        inputs = [width, *before][-1] + width * self.concat_input
        self.cells = nn.ModuleList(
            Cell(chosen["rnn_type"], size if i else inputs, size)
            for i in range(chosen["rnn_layers"])
        )
        self.layer_norm = nn.LayerNorm(size) if chosen["layer_norm"] else None
        inputs = size + width * self.concat_output
        self.layers = mlp(inputs, chosen["hidden_sizes"], outputs, activation)

    def forward(self, observation: Observation, state: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self.encoder(observation).to(next(self.layers.parameters()))
        shape = (*features.shape[:-1], self.state_size)
        state = features.new_zeros(shape) if state is None else state.to(features)
        if state.shape != shape:
            raise unfit_state(state.shape, shape)
        x = self.before(features)
        new_state: list[Tensor] = []
        x = torch.cat([x, features], -1) if self.concat_input else x
        for cell, own in zip(self.cells, _parts(state, len(self.cells)), strict=True):
            new_state += (own_new := cell(x, _parts(own, self.state_shape[1])))
            x = own_new[0]
        x = x if self.layer_norm is None else self.layer_norm(x)
        x = torch.cat([x, features], -1) if self.concat_output else x
        return self.layers(x), torch.cat(new_state, -1)

    def input_layers(self) -> list[tuple[Any, int]]:
        """Gives each layer that reads the encoder, with the column at which that begins."""
        first_cell = self.cells[0].get_submodule("from_input")
        found = [(self.before[0] if self.before else first_cell, 0)]
        if self.concat_input:
            found.append((first_cell, self.before[-2].get_parameter("bias").numel()))
        if self.concat_output:
            found.append((self.layers[0], self.state_shape[2]))
        return found

    def _extend_chain(self, chain: Chain) -> Chain:
        read = chain.reader.attribute
        if read(self, "concat_input") or read(self, "concat_output"):
            raise CannotFuse("it joins the observation to a later layer")
        chain = through_child(self, "before", through_child(self, "encoder", chain))
        for cell in chain.reader.children(read(self, "cells")):
            chain = through(cell, chain)
        return through_child(self, "layers", through_child(self, "layer_norm", chain))

    def extra_repr(self) -> str:
        return f"concat_input={self.concat_input}, concat_output={self.concat_output}"
