"""How Python calls a CPU kernel: with a `Job`, and with arrays and tensors as bare addresses."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.dispatcher import Dispatcher
from numba.extending import NativeValue, models, register_model, unbox

from .interface import CannotCompile

if TYPE_CHECKING:
    from numba.core.pythonapi import _UnboxContext

Memory = Any  # an array, a tensor or None, of which a kernel is handed only the address
# numba's view of an array: four words, the address, and NumPy's 64 sizes and strides at most.
_DATA_WORD, _ARRAY_WORDS = 4, 5 + 2 * 64


class Job(NamedTuple):
    """What a plan knows of its calls. Fields named `*_at` are the addresses of the state."""

    work: int
    outer: int
    features: int
    inner: int
    row_length: int  # this and the next are 0 for contiguous input
    row_stride: int
    mean_at: int
    var_at: int
    count_at: int
    skipped_at: int
    settings_at: int
    paused_at: int
    peak_at: int  # 0 for all but rewards


def pack(job: tuple[int, ...]) -> np.ndarray:
    """Gives a job as a kernel takes it, which is quicker than a tuple of Python's integers."""
    return np.array(job, np.intp)


def record_type(record: type[NamedTuple]) -> types.Type:
    """numba's type for a `NamedTuple` class of integers."""
    return types.NamedUniTuple(types.intp, len(record._fields), record)


@functools.cache
def machine_code(
    kernel: Dispatcher, job: type[NamedTuple], *arguments: str | type[int]
) -> Callable[..., Any]:
    """An entry for a packed `job` and memory of these dtypes. Its calls inspect no types."""
    rest = [
        types.intp if a is int else MemoryType(numba.from_dtype(np.dtype(a))) for a in arguments
    ]
    try:
        code: Callable[..., object] = kernel.compile((MemoryType(record_type(job)), *rest))
    except Exception as error:  # numba, LLVM and the cache on disk each raise their own kinds
        raise CannotCompile(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    return code


class MemoryType(types.Type):
    """Lets one compiled kernel serve arrays and tensors, and converts neither."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Memory({dtype})")


register_model(MemoryType)(models.OpaqueModel)


@unbox(MemoryType)
def _address_of(_: MemoryType, argument: ir.Value, c: "_UnboxContext") -> NativeValue:
    """In C: 0 for None, else an array's start, else the object's `data_ptr()`."""
    builder, python = c.builder, c.pyapi

    def call(name: str, result: ir.Type, *args: ir.Value, variadic: bool = False) -> ir.Value:
        fixed = [arg.type for arg in (args[:-1] if variadic else args)]
        kind = ir.FunctionType(result, fixed, var_arg=variadic)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    null = cgutils.get_null_value(python.voidptr)
    address = cgutils.alloca_once_value(builder, null)
    with builder.if_then(builder.icmp_unsigned("!=", argument, python.borrow_none())):
        view = cgutils.alloca_once(builder, python.voidptr, _ARRAY_WORDS)
        is_no_array = call(
            "numba_adapt_ndarray", cgutils.int32_t, argument, builder.bitcast(view, python.voidptr)
        )
        with builder.if_else(cgutils.is_true(builder, is_no_array)) as (tensor, array):
            with tensor:
                name = builder.load(_interned("data_ptr", c))
                number = call(
                    "PyObject_CallMethodObjArgs", python.pyobj, argument, name, null, variadic=True
                )
                with builder.if_then(cgutils.is_not_null(builder, number)):
                    builder.store(python.long_as_voidptr(number), address)
                    python.decref(number)
            with array:
                builder.store(builder.load(cgutils.gep(builder, view, _DATA_WORD)), address)
    return NativeValue(builder.load(address), is_error=python.c_api_error())


def _interned(text: str, c: "_UnboxContext") -> ir.Value:
    """A static variable with the Python string, since making one costs more than the call."""
    builder, python = c.builder, c.pyapi
    variable = cgutils.add_global_variable(builder.module, python.pyobj, text)
    variable.linkage, variable.initializer = "internal", cgutils.get_null_value(python.pyobj)
    with builder.if_then(cgutils.is_null(builder, builder.load(variable)), likely=False):
        kind = ir.FunctionType(python.pyobj, [python.cstring])
        intern = cgutils.get_or_insert_function(builder.module, kind, "PyUnicode_InternFromString")
        letters = c.context.insert_const_string(builder.module, text)
        builder.store(builder.call(intern, [letters]), variable)
    return variable
