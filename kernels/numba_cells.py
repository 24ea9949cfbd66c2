"""The gates of an LSTM and a GRU, with torch's formulas and in its order.

Each gate is `size` neighbouring values. `x` holds the input's share of the gates, followed by the
state, and `from_state` the state's share. The state changes in place, and h is copied to the front.
"""

from .numba_activations import ZERO, activate
from .numba_primitives import Pointer, advance, internal
from .program import Op

_SIGMOID, _TANH = int(Op.SIGMOID), int(Op.TANH)


@internal
def finish_lstm(x: Pointer, from_state: Pointer, size: int) -> None:
    input_gate, forget_gate, candidate = x, advance(x, size), advance(x, 2 * size)
    output_gate, h, c = advance(x, 3 * size), advance(x, 4 * size), advance(x, 5 * size)
    for i in range(4 * size):
        x[i] += from_state[i]
    activate(_SIGMOID, input_gate, 2 * size, ZERO, ZERO)  # with the forget gate
    activate(_TANH, candidate, size, ZERO, ZERO)
    activate(_SIGMOID, output_gate, size, ZERO, ZERO)
    for i in range(size):
        h[i] = c[i] = forget_gate[i] * c[i] + input_gate[i] * candidate[i]
    activate(_TANH, h, size, ZERO, ZERO)
    for i in range(size):
        x[i] = h[i] = output_gate[i] * h[i]


@internal
def finish_gru(x: Pointer, from_state: Pointer, size: int) -> None:
    reset_gate, update_gate = x, advance(x, size)
    candidate, h = advance(x, 2 * size), advance(x, 3 * size)
    for i in range(2 * size):
        x[i] += from_state[i]
    activate(_SIGMOID, reset_gate, 2 * size, ZERO, ZERO)  # with the update gate
    for i in range(size):
        candidate[i] += reset_gate[i] * from_state[2 * size + i]
    activate(_TANH, candidate, size, ZERO, ZERO)
    for i in range(size):
        x[i] = h[i] = candidate[i] + update_gate[i] * (h[i] - candidate[i])
