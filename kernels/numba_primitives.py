"""What the kernels need of numba beyond plain Python: how they compile, and C-like primitives.

Unlike array views, pointers cost no reference counting and no test for negative indices.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Pointer = Any
Array = np.ndarray

_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

# No fastmath: even a subset of its flags lets NaN pass the tests for bad values.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def internal(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def entry(function: Callable[..., Any], nogil: bool = False) -> Any:
    """Compile a function that Python calls, and keep the machine code on disk."""
    # numba's cache goes by this name, and would miss a change to a function in another file.
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return numba.njit(cache=True, nogil=nogil, **_OPTIONS)(function)
    except RuntimeError:  # no folder is writable, so compile in every process
        return numba.njit(nogil=nogil, **_OPTIONS)(function)


def entry_without_gil(function: Callable[..., Any]) -> Any:
    return entry(function, nogil=True)


def _pointer_from_address(element: Any) -> Any:
    result = types.CPointer(element)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return intrinsic(lambda _, address: (result(address), emit))


doubles_at = _pointer_from_address(types.float64)
floats_at = _pointer_from_address(types.float32)
flags_at = _pointer_from_address(types.boolean)


@intrinsic
def data(_: Any, array: Any) -> Any:
    """The start of a contiguous array. For a local array, call `keep_alive` after the last use."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """numba frees an array after its last mention, even while a pointer into it is in use."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_dummy_value()

    return types.none(array), emit


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), emit


@intrinsic
def as_work_type(_: Any, scratch: Any, x: Any) -> Any:
    """`scratch` as a pointer to float64 if `x` points to float64, else to float32."""
    result = types.CPointer(types.float64 if x.dtype == types.float64 else types.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(scratch, x), emit


@intrinsic
def plain(_: Any, number: Any) -> Any:
    """An integer literal as an ordinary integer, or the callee would be compiled again for it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0]

    return types.intp(types.intp), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float64, as one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = args[0].type
        shape = ir.FunctionType(double, [double] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [double], shape), args)

    return types.float64(types.float64, types.float64, types.float64), emit
