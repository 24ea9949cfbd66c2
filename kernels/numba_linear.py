"""A linear layer on weights in torch's own layout, (outputs, inputs), so that none is ever copied.

A few rows take dot products. Many are transposed, so that they fill whole vectors, and each weight
is broadcast over them. The innermost loops are LLVM's vector code, because the compiler would not
keep that many sums in registers by itself.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

from .numba_primitives import Lowering, Operands, Pointer, advance, internal

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[-1].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # float32 in a register
_HAS_32_REGISTERS = "+avx512f" in _FEATURES or "+sse2" not in _FEATURES
MOST_ROWS = (4 if _HAS_32_REGISTERS else 2) * LANES
ROWS_TOGETHER = 4 if _HAS_32_REGISTERS else 2  # that share the weights of their dot products
# Outputs at a time. Fewer sums would wait for each other, and more would not fit the registers.
_FOR_MOST_ROWS, _FOR_FEWER_ROWS, _FOR_ROWS_TOGETHER = 6, 8, 4
SPARE_FEATURES = _FOR_FEWER_ROWS  # how far past its outputs a layer may write

_FLOAT, _INDEX = ir.FloatType(), cgutils.int32_t
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Block:
    """Emits what both kinds of product need. Past the last output, the last one is repeated."""

    def __init__(self, builder: ir.IRBuilder, arguments: Operands, outputs: int) -> None:
        self.builder = builder
        weight, bias, self.x, self.y, self.inputs, first, last, self.stride = arguments
        places = [builder.add(first, first.type(i)) for i in range(outputs)]
        places = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in places]
        self.weights = [builder.gep(weight, [builder.mul(i, self.inputs)]) for i in places]
        self.bias_pointers = [builder.gep(bias, [i]) for i in places]
        self.remaining = builder.sub(builder.add(last, last.type(1)), first)

    def vector_at(self, pointer: ir.Value, index: ir.Value | int) -> ir.Value:
        index = cgutils.intp_t(index) if isinstance(index, int) else index
        return self.builder.bitcast(self.builder.gep(pointer, [index]), _VECTOR.as_pointer())

    def lanes(self, first: ir.Value, second: ir.Value, chosen: Sequence[int]) -> ir.Value:
        mask = ir.VectorType(_INDEX, len(chosen))(list(chosen))
        return self.builder.shuffle_vector(first, second, mask)

    def broadcast(self, value: ir.Value, lanes: int = LANES) -> ir.Value:
        empty = ir.VectorType(value.type, 1)(ir.Undefined)
        alone = self.builder.insert_element(empty, value, _INDEX(0))
        return self.lanes(alone, alone, [0] * lanes)

    def load_first(self, pointer: ir.Value, count: ir.Value, lanes: int = LANES) -> ir.Value:
        """Loads a vector that is 0 from `count` on, and touches no memory there."""
        builder, kind = self.builder, ir.VectorType(_FLOAT, lanes)
        places = ir.VectorType(_INDEX, lanes)(list(range(lanes)))
        inside = builder.icmp_signed(
            "<", places, self.broadcast(builder.trunc(count, _INDEX), lanes)
        )
        arguments = builder.bitcast(pointer, kind.as_pointer()), _INDEX(4), inside, kind(None)
        return self.call(f"llvm.masked.load.v{lanes}f32.p0", *arguments)

    def call(self, name: str, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(arguments[-1].type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def add_products(self, totals: list[ir.Value], weight: ir.Value, xs: list[ir.Value]) -> None:
        for total, x in zip(totals, xs, strict=True):
            added = self.call(f"llvm.fmuladd.v{LANES}f32", weight, x, self.builder.load(total))
            self.builder.store(added, total)

    def sums_of(self, vectors: list[ir.Value]) -> ir.Value:
        """Gives one vector with the sum of each. Adding neighbours makes one vector of two."""
        count = len(vectors)
        while len(vectors) * vectors[0].type.count > count or len(vectors) > 1:
            width, pairs = vectors[0].type.count, [*zip(vectors[::2], vectors[1::2], strict=False)]
            if len(vectors) * width == count:  # all is added up, in vectors that are too short
                vectors = [self.lanes(a, b, range(2 * width)) for a, b in pairs]
                continue
            stop = 2 * width if pairs else width
            vectors = [
                self.builder.fadd(*(self.lanes(a, b, range(start, stop, 2)) for start in (0, 1)))
                for a, b in pairs or [(vectors[0], vectors[0])]
            ]
        return vectors[0]


def _product(emit: Callable[[_Block], None], outputs: int) -> Callable[..., None]:
    """Makes the function that computes so many `outputs`, from the `first`, for some rows."""

    @intrinsic
    def product(
        _: object, weight: types.Type, bias: types.Type, x: types.Type, y: types.Type,
        inputs: types.Type, first: types.Type, last: types.Type, stride: types.Type,
    ) -> Lowering:  # fmt: skip
        def emit_product(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands
        ) -> ir.Value:
            emit(_Block(builder, args, outputs))
            return context.get_dummy_value()

        return types.none(weight, bias, x, y, *[types.intp] * 4), emit_product

    return product


def _broadcasting(vectors: int) -> Callable[[_Block], None]:
    def emit(block: _Block) -> None:
        builder, starts = block.builder, range(0, vectors * LANES, LANES)
        sums = [
            [cgutils.alloca_once_value(builder, block.broadcast(bias)) for _ in starts]
            for bias in map(builder.load, block.bias_pointers)
        ]
        with cgutils.for_range(builder, block.inputs) as loop:
            feature = builder.gep(block.x, [builder.mul(loop.index, loop.index.type(starts.stop))])
            xs = [builder.load(block.vector_at(feature, start), align=4) for start in starts]
            for weights, totals in zip(block.weights, sums, strict=True):
                weight = block.broadcast(builder.load(builder.gep(weights, [loop.index])))
                block.add_products(totals, weight, xs)
        for i, total in enumerate(total for totals in sums for total in totals):
            builder.store(builder.load(total), block.vector_at(block.y, i * LANES), align=4)

    return emit


def _dot_products(rows: int) -> Callable[[_Block], None]:
    def emit(block: _Block) -> None:
        builder, word, outputs = block.builder, cgutils.intp_t, len(block.weights)
        starts = [builder.mul(block.stride, word(row)) for row in range(rows)]
        sums = [
            [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in starts]
            for _ in block.weights
        ]

        def add_products(at: ir.Value, load: Callable[[ir.Value], ir.Value]) -> None:
            xs = [load(block.vector_at(block.x, builder.add(start, at))) for start in starts]
            for weights, totals in zip(block.weights, sums, strict=True):
                block.add_products(totals, load(block.vector_at(weights, at)), xs)

        whole = builder.and_(block.inputs, word(-LANES))
        with cgutils.for_range_slice(builder, word(0), whole, word(LANES)) as (at, _):
            add_products(at, lambda pointer: builder.load(pointer, align=4))
        rest = builder.sub(block.inputs, whole)
        with builder.if_then(cgutils.is_true(builder, rest)):
            add_products(whole, lambda pointer: block.load_first(pointer, rest))
        totals = block.sums_of([builder.load(s[row]) for row in range(rows) for s in sums])
        biases = block.load_first(block.bias_pointers[0], block.remaining, outputs)
        for row, start in enumerate(starts):
            own = block.lanes(totals, totals, range(row * outputs, (row + 1) * outputs))
            target = builder.bitcast(builder.gep(block.y, [start]), own.type.as_pointer())
            builder.store(builder.fadd(own, biases), target, align=4)

    return emit


_for_one_row = _product(_dot_products(1), _FOR_FEWER_ROWS)
_for_few_rows = _product(_dot_products(ROWS_TOGETHER), _FOR_ROWS_TOGETHER)
_for_one_vector = _product(_broadcasting(1), _FOR_FEWER_ROWS)
_for_two_vectors = _product(_broadcasting(2), _FOR_FEWER_ROWS)
_for_most_rows = _product(_broadcasting(MOST_ROWS // LANES), _FOR_MOST_ROWS)


@internal
def linear_by_rows(
    weight: Pointer, bias: Pointer, x: Pointer, y: Pointer,
    inputs: int, outputs: int, rows: int, stride: int,
) -> None:  # fmt: skip
    """For rows that lie `stride` apart: one, or a multiple of `ROWS_TOGETHER`."""
    last = outputs - 1
    if rows == 1:
        for i in range(0, outputs, _FOR_FEWER_ROWS):
            _for_one_row(weight, bias, x, advance(y, i), inputs, i, last, stride)
        return
    for i in range(0, outputs, _FOR_ROWS_TOGETHER):
        for at in range(0, rows * stride, ROWS_TOGETHER * stride):
            _for_few_rows(weight, bias, advance(x, at), advance(y, at + i), inputs, i, last, stride)


@internal
def linear_by_features(
    weight: Pointer, bias: Pointer, x: Pointer, y: Pointer, inputs: int, outputs: int, rows: int
) -> None:
    """For (features, rows), where `rows` is `LANES`, twice that, or `MOST_ROWS`."""
    last = outputs - 1
    if rows == MOST_ROWS:
        for i in range(0, outputs, _FOR_MOST_ROWS):
            _for_most_rows(weight, bias, x, advance(y, i * rows), inputs, i, last, rows)
    elif rows == LANES:
        for i in range(0, outputs, _FOR_FEWER_ROWS):
            _for_one_vector(weight, bias, x, advance(y, i * rows), inputs, i, last, rows)
    else:
        for i in range(0, outputs, _FOR_FEWER_ROWS):
            _for_two_vectors(weight, bias, x, advance(y, i * rows), inputs, i, last, rows)
