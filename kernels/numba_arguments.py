"""How Python calls a CPU kernel: with a `Job`, and with arrays and tensors as bare addresses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

Memory = Any  # an array, a tensor or None, of which a kernel is handed only the address
_STRIDED = cgutils.int32_t(0x18)  # PyBUF_STRIDES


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

    def packed(self) -> bytes:
        """As a kernel takes it, which is quicker than a tuple of Python's integers."""
        return np.array(self, np.intp).tobytes()


_JOB = types.NamedUniTuple(types.intp, len(Job._fields), Job)


@functools.cache
def machine_code(kernel: Any, *arguments: str | type[int]) -> Callable[..., Any]:
    """An entry for a packed `Job` and memory of these dtypes. Its calls inspect no types."""
    rest = [
        types.intp if a is int else MemoryType(numba.from_dtype(np.dtype(a))) for a in arguments
    ]
    code: Callable[..., Any] = kernel.compile((MemoryType(_JOB), *rest))
    return code


class MemoryType(types.Type):
    """Lets one compiled kernel serve arrays and tensors, and converts neither."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Memory({dtype})")


register_model(MemoryType)(models.OpaqueModel)


@unbox(MemoryType)
def _address_of(_: Any, argument: Any, c: Any) -> Any:
    """In C: 0 for None, else the start of the object's buffer, else its `data_ptr()`."""
    builder, python = c.builder, c.pyapi

    def call(name: str, result: Any, *args: Any, variadic: bool = False) -> Any:
        fixed = [arg.type for arg in (args[:-1] if variadic else args)]
        kind = ir.FunctionType(result, fixed, var_arg=variadic)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    null = cgutils.get_null_value(python.voidptr)
    address = cgutils.alloca_once_value(builder, null)
    with builder.if_then(builder.icmp_unsigned("!=", argument, python.borrow_none())):
        has_buffer = call("PyObject_CheckBuffer", cgutils.int32_t, argument)
        with builder.if_else(cgutils.is_true(builder, has_buffer)) as (array, tensor):
            with array:
                view = python.alloca_buffer()
                failed = call("PyObject_GetBuffer", cgutils.int32_t, argument, view, _STRIDED)
                with builder.if_then(cgutils.is_null(builder, failed)):
                    start = builder.load(builder.bitcast(view, python.voidptr.as_pointer()))
                    builder.store(start, address)
                    python.release_buffer(view)
            with tensor:
                name = builder.load(_interned("data_ptr", c))
                number = call(
                    "PyObject_CallMethodObjArgs", python.pyobj, argument, name, null, variadic=True
                )
                with builder.if_then(cgutils.is_not_null(builder, number)):
                    builder.store(python.long_as_voidptr(number), address)
                    python.decref(number)
    return NativeValue(builder.load(address), is_error=python.c_api_error())


def _interned(text: str, c: Any) -> Any:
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
