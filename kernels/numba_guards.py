"""Checks `Guards` in machine code. In Python that takes many times as long as a small policy.

Objects are asked through Python's C interface, and tensors through DLPack's.
"""

import ctypes

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from torch import Tensor

from .guards import MISSING, Guards
from .numba_primitives import (
    Lowering,
    Operands,
    Pointer,
    address_of,
    advance,
    inlined,
    integers_at,
    internal,
)

_word = types.intp
_dict_item = types.ExternalFunction("PyDict_GetItem", _word(_word, _word))
_dict_next = types.ExternalFunction("PyDict_Next", types.int32(_word, _word, _word, _word))
_dict_size = types.ExternalFunction("PyDict_Size", _word(_word))
_list_item = types.ExternalFunction("PyList_GetItem", _word(_word, _word))
_list_size = types.ExternalFunction("PyList_Size", _word(_word))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())

_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # of PyObject's `ob_type`
_DLPACK_MAJOR, _DLPACK_FLOAT = 1, 2
_HEADER = 10  # the words before a table's rows: 5 counts, 2 addresses, and 3 of scratch


class _ExchangeApi(ctypes.Structure):
    """The start of `DLPackExchangeAPI` in dlpack.h."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def _find_tensor_reader() -> int:
    """The address of torch's function that fills a `DLTensor`, or 0 if it has none."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(_ExchangeApi), ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")[0]
    return (api.dltensor_from_py_object_no_sync or 0) if api.major == _DLPACK_MAJOR else 0


TENSOR_READER = _find_tensor_reader()


def table_of(guards: Guards) -> np.ndarray:
    """Lays the guards out for `guards_hold`. Without `TENSOR_READER` it leaves the tensors out."""
    tensors = [tensor for tensor, _ in guards.tensors.values()] if TENSOR_READER else []
    sections: tuple[list[tuple[int, ...]], ...] = (
        [(id(table), id(key), id(value), 0) for table, key, value in guards.items.values()],
        [(id(table), size) for table, size in guards.sizes.values()],
        [(id(now), len(before), *map(id, before)) for now, before in guards.lists.values()],
        [(id(thing) + _TYPE_OFFSET, id(kind)) for thing, kind in guards.types.values()],
        [(id(t), t.data_ptr(), 8 * t.itemsize, t.numel(), (1, *t.shape)[-1]) for t in tensors],
    )
    rows = (word for section in sections for row in section for word in row)
    return np.array([*map(len, sections), id(MISSING), TENSOR_READER, 0, 0, 0, *rows], np.intp)


@intrinsic
def _read_tensor(_: object, reader: types.Type, tensor: types.Type) -> Lowering:
    """Calls the reader, and gives its status and what `_has_layout` needs of the `DLTensor`."""
    result = types.UniTuple(types.intp, 7)

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Operands) -> ir.Value:
        word, i32, i8 = cgutils.intp_t, cgutils.int32_t, cgutils.int8_t
        fields = [word, i32, i32, i32, i8, i8, ir.IntType(16), word, word, word]
        dl_tensor = cgutils.alloca_once(builder, ir.LiteralStructType(fields), zfill=True)
        function = ir.FunctionType(i32, [word, dl_tensor.type]).as_pointer()
        failed = builder.call(builder.inttoptr(args[0], function), [args[1], dl_tensor])
        filled = cgutils.unpack_tuple(builder, builder.load(dl_tensor), len(fields))
        start, _, _, dimensions, code, bits, _, shape, strides, offset = filled
        found = failed, builder.add(start, offset), code, bits, dimensions, shape, strides
        return context.make_tuple(builder, result, [builder.zext(x, word) for x in found])

    return result(types.intp, types.intp), emit


@inlined
def _has_layout(reader: int, row: Pointer) -> bool:
    failed, address, code, bits, dimensions, shape_at, strides_at = _read_tensor(reader, row[0])
    if failed:
        _clear_error()
        return False
    shape, strides, size = integers_at(shape_at), integers_at(strides_at), 1
    for dim in range(dimensions - 1, -1, -1):
        if shape[dim] != 1 and strides[dim] != size:
            return False
        size *= shape[dim]
    width = shape[dimensions - 1] if dimensions else 1
    return code == _DLPACK_FLOAT and (address, bits, size, width) == (
        row[1],
        row[2],
        row[3],
        row[4],
    )


@inlined
def _is_at(row: Pointer, place: int, scratch: Pointer) -> bool:
    """Whether the dict's entry at this place is the row's. `scratch[0]` is left at the next one."""
    scratch[0] = place
    place_at, key_at = address_of(scratch), address_of(advance(scratch, 1))
    exists = _dict_next(row[0], place_at, key_at, address_of(advance(scratch, 2)))
    return exists != 0 and scratch[1] == row[1] and scratch[2] == row[2]


@inlined
def _has_item(row: Pointer, missing: int, scratch: Pointer) -> bool:
    """Tries the place in the dict where the item was last found, which is quicker than hashing."""
    if row[2] != missing and _is_at(row, row[3], scratch):
        return True
    if (_dict_item(row[0], row[1]) or missing) != row[2]:
        return False
    if row[2] != missing:
        row[3] = 0
        while not _is_at(row, row[3], scratch) and scratch[0] > row[3]:
            row[3] = scratch[0]
    return True


@internal
def guards_hold(table: Pointer) -> bool:
    """`Guards.hold` for what `table_of` gave. The caller must have the GIL."""
    items, sizes, lists, kinds, tensors = table[0], table[1], table[2], table[3], table[4]
    missing, reader, scratch, row = table[5], table[6], advance(table, 7), advance(table, _HEADER)
    for _ in range(items):
        if not _has_item(row, missing, scratch):
            return False
        row = advance(row, 4)
    for _ in range(sizes):
        if _dict_size(row[0]) != row[1]:
            return False
        row = advance(row, 2)
    for _ in range(lists):
        if _list_size(row[0]) != row[1]:
            return False
        for i in range(row[1]):
            if _list_item(row[0], i) != row[2 + i]:
                return False
        row = advance(row, 2 + row[1])
    for _ in range(kinds):
        if integers_at(row[0])[0] != row[1]:
            return False
        row = advance(row, 2)
    for _ in range(tensors):
        if not _has_layout(reader, row):
            return False
        row = advance(row, 5)
    return True
