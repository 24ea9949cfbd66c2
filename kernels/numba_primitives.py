"""What the kernels need of numba beyond plain Python: how they compile, and C-like primitives.

Unlike array views, pointers cost no reference counting and no test for negative indices.
"""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic

from .numba_arguments import MemoryType

Pointer = Any
Array = np.ndarray
Operands = Sequence[ir.Value]
# What an intrinsic gives for its arguments' types: its signature, and what emits its code.
Lowering = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Operands], ir.Value]]

_FOLDER = Path(__file__).parent
_CONSTANTS = "slots.py", "interface.py", "program.py"
_FILES = *sorted(_FOLDER.glob("numba_*.py")), *(_FOLDER / name for name in _CONSTANTS)
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))

# No fastmath: even a subset of its flags lets NaN pass the tests for bad values.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def internal(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., object]) -> Dispatcher:
    """Compile a function for use in loops, which a call would keep from being vectorized."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def entry(function: Callable[..., object], nogil: bool = False) -> Dispatcher:
    """Compile a function that Python calls, and keep the machine code on disk."""
    # numba's cache goes by this name, and would miss a change to a function in another file.
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return numba.njit(cache=True, nogil=nogil, **_OPTIONS)(function)
    except RuntimeError:  # no folder is writable, so compile in every process
        return numba.njit(nogil=nogil, **_OPTIONS)(function)


def entry_without_gil(function: Callable[..., object]) -> Dispatcher:
    return entry(function, nogil=True)


def pointer_reader(element: types.Type) -> Callable[[int], Pointer]:
    """Makes the function that takes an address for a pointer to this type."""
    result = types.CPointer(element)

    @intrinsic
    def pointer_at(_: object, address: types.Type) -> Lowering:
        def emit(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands
        ) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(result))

        return result(address), emit

    return pointer_at


doubles_at, floats_at, integers_at = map(pointer_reader, (types.float64, types.float32, types.intp))


@intrinsic
def address_of(_: object, pointer: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return builder.ptrtoint(args[0], cgutils.intp_t)

    return types.intp(pointer), emit


@intrinsic
def data(_: object, owner: types.Type) -> Lowering:
    """The start of `Memory`, or of a local array, which needs `keep_alive` after the last use."""
    result = types.CPointer(owner.dtype)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        if isinstance(owner, MemoryType):
            return builder.bitcast(args[0], context.get_value_type(result))
        return context.make_array(owner)(context, builder, args[0]).data

    return result(owner), emit


@intrinsic
def is_given(_: object, pointer: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return cgutils.is_not_null(builder, args[0])

    return types.boolean(pointer), emit


@intrinsic
def is_same(_: object, a: types.Type, b: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return builder.icmp_unsigned("==", args[0], builder.bitcast(args[1], args[0].type))

    return types.boolean(a, b), emit


@intrinsic
def nothing_like(_: object, pointer: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return cgutils.get_null_value(args[0].type)

    return pointer(pointer), emit


@intrinsic
def as_type_of(_: object, scratch: types.Type, pointer: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return builder.bitcast(args[0], args[1].type)

    return pointer(scratch, pointer), emit


@intrinsic
def keep_alive(_: object, array: types.Type) -> Lowering:
    """numba frees an array after its last mention, even while a pointer into it is in use."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return context.get_dummy_value()

    return types.none(array), emit


@intrinsic
def advance(_: object, pointer: types.Type, elements: types.Type) -> Lowering:
    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), emit


@intrinsic
def as_work_type(_: object, scratch: types.Type, x: types.Type) -> Lowering:
    """`scratch` as a pointer to float64 if `x` points to float64, else to float32."""
    result = types.CPointer(types.float64 if x.dtype == types.float64 else types.float32)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(scratch, x), emit


@intrinsic
def runtime_int(_: object, number: types.Type) -> Lowering:
    """Hides that `number` is a literal. numba would compile the callee again for each one."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        return args[0]

    return types.intp(types.intp), emit


@intrinsic
def multiply_add(_: object, a: types.Type, b: types.Type, c: types.Type) -> Lowering:
    """`a * b + c`, as one instruction where the processor has it. In float64 unless none is."""
    kind = types.float32 if a == b == c == types.float32 else types.float64

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        number = args[0].type
        shape = ir.FunctionType(number, [number] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [number], shape), args)

    return kind(kind, kind, kind), emit
