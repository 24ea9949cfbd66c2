"""A whole policy as data: how its input is normalized, and the steps that follow."""

import enum
from typing import NamedTuple

from torch import Tensor

from .interface import State


class Op(enum.IntEnum):
    """`a` and `b` are a step's operands."""

    LINEAR = enum.auto()  # a: the weight; b: the bias, if any
    STANDARDIZE = enum.auto()  # LayerNorm without its weights; a: eps
    ARGMAX = enum.auto()  # a: the size of each group of choices; b: what its first one is called
    DENORMALIZE = enum.auto()  # a: the statistics, which repeat if they are for fewer features
    # RECURRENT: the rest of a cell, after the LINEAR on its input. a and b: that on its state.
    LSTM = enum.auto()
    GRU = enum.auto()
    # WITH_OPERAND: one for each feature, or one for all.
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    AT_LEAST = enum.auto()
    AT_MOST = enum.auto()
    # The activations.
    TANH = enum.auto()
    RELU = enum.auto()
    LEAKY_RELU = enum.auto()  # a: the slope below 0
    ELU = enum.auto()  # a * (exp(b * x) - 1) below 0
    SIGMOID = enum.auto()
    SILU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    MISH = enum.auto()
    SOFTPLUS = enum.auto()  # a: beta; b: the threshold


RECURRENT = Op.LSTM, Op.GRU
WITH_OPERAND = Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.AT_LEAST, Op.AT_MOST

# A tensor is contiguous float32. It stays live, as statistics do.
Operand = Tensor | State | float | tuple[int, ...] | None


class Step(NamedTuple):
    """It reads the first `inputs` features of each row, and leaves `outputs`."""

    op: Op
    inputs: int
    outputs: int
    a: Operand = None
    b: Operand = None

    @property
    def state_size(self) -> int:
        """How many values it keeps for each row: h, and after that an LSTM's c."""
        return self.outputs * {Op.LSTM: 2, Op.GRU: 1}.get(self.op, 0)


class Segment(NamedTuple):
    """Neighbouring columns of the input that are prepared alike."""

    width: int
    limit: float  # of the raw values, on both sides
    statistics: State | None


class Program(NamedTuple):
    segments: tuple[Segment, ...]
    steps: tuple[Step, ...]
    output_shape: tuple[int, ...]  # for one row, whose first features fill it
    gives_integers: bool
