"""Reads a pickle as a description of objects. Nothing that it names is imported or called.

`pickle.Unpickler` with stand-in classes would not do: a few bytes can make it allocate gigabytes.
"""

import dataclasses
import io
import itertools
import math
import pickletools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchnorm.files.opening import CUT_OFF

MAX_BYTES = 1 << 26
MAX_OPERATIONS = 500_000
MAX_DEPTH = 100

_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict}
_ARITY = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "BUILD": 1}
_ARITY |= {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "STACK_GLOBAL": 2, "BINPERSID": 1}
_UP_TO_MARK = ("TUPLE", "LIST", "DICT", "FROZENSET", "APPENDS", "ADDITEMS", "SETITEMS")
_IN_PLACE = ("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS", "BUILD")
_REQUIRED = object()


@dataclasses.dataclass(eq=False, repr=False)
class Described:
    """What calling `name` with `args`, and then setting `state`, would have made."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name[:80]}>"


def parse(content: bytes) -> Any:
    return parse_next(io.BytesIO(content))


def parse_next(stream: io.BytesIO, references: list[Described] | None = None) -> Any:
    """One pickle of a stream. `references` gains those to data outside it, such as a tensor's."""
    stack: list[tuple[Any, int]] = []  # each value, with how deep it is nested
    marks: list[int] = []
    memo: dict[Any, tuple[Any, int]] = {}
    for op, argument in operations(stream):
        if _LITERAL.fullmatch(op) or op in _CONSTANTS:
            stack.append((_CONSTANTS.get(op, argument), 0))
        elif op in _EMPTY:
            stack.append((_EMPTY[op](), 0))
        elif op == "GLOBAL":
            stack.append((Described(str(argument).replace(" ", ".")), 0))
        elif op == "MARK":
            marks.append(len(stack))
        elif op in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif op in ("POP", "POP_MARK"):
            del stack[-1 if op == "POP" else marks.pop() :]
        elif op in _ARITY or op in _UP_TO_MARK:
            start = len(stack) - _ARITY[op] if op in _ARITY else marks.pop()
            operands, stack[start:] = stack[start:], []
            target, depth = stack.pop() if op in _IN_PLACE else (None, 0)
            depth = max([depth, *(1 + nested for _, nested in operands)])
            if depth > MAX_DEPTH:
                raise ValueError(f"it is past the limit of {MAX_DEPTH} levels of nesting.")
            stack.append((_combine(op, target, [value for value, _ in operands]), depth))
            if op == "BINPERSID" and references is not None and stack[-1][0].name == "persistent":
                references.append(stack[-1][0])
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the pickle operation {op}, which statistics never need.")
    return stack.pop()[0]


def operations(stream: io.BytesIO) -> Iterator[tuple[str, Any]]:
    """The names and arguments of one pickle's operations."""
    if stream.read(1) != b"\x80":
        raise ValueError("it is not a pickle of protocol 2 or later.")
    stream.seek(-1, io.SEEK_CUR)
    try:
        for opcode, argument, _ in itertools.islice(pickletools.genops(stream), MAX_OPERATIONS):
            yield opcode.name, argument
    except ValueError as error:
        cause = "it is damaged." if stream.read(1) else CUT_OFF
        if stream.seek(0, io.SEEK_END) <= MAX_BYTES:
            raise ValueError(f"{cause} ({error})") from error
    if stream.tell() > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB for a pickle.")
    if opcode.name != "STOP":
        raise ValueError(f"it is past the limit of {MAX_OPERATIONS} pickle operations.")


def _combine(op: str, target: object, values: list[Any]) -> Any:
    if op.startswith("TUPLE"):
        return tuple(values)
    if op == "STACK_GLOBAL":
        return Described(".".join(values)[:300])
    if op == "BINPERSID":
        kind, *details = values[0]
        # torch's older format writes a module's class this way, along with its source code.
        return (
            details[0]
            if type(kind) is str and kind == "module"
            else Described("persistent", tuple(values[0]))
        )
    if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        name = values[0].name
        return {} if name.endswith((".OrderedDict", ".defaultdict")) else Described(name, values[1])
    if op == "BUILD":
        if isinstance(target, Described):
            target.state = values[0]
        return target
    if op in ("DICT", "SETITEM", "SETITEMS"):
        target = {} if op == "DICT" else target
        if isinstance(target, dict):
            target.update(zip(map(_cheap_key, values[::2]), values[1::2], strict=True))
        return target
    if isinstance(target, list):
        target.extend(values)
    return values if target is None else target


def _cheap_key(key: object) -> Any:
    """Hashing a tuple of shared tuples, or integers chosen to collide, could take for ever."""
    return key if type(key) is str or (type(key) is int and abs(key) < 1 << 31) else object()


def class_name(source: object) -> str:
    return (
        source.name.rpartition(".")[2] if isinstance(source, Described) else type(source).__name__
    )


def attributes(source: object) -> dict[str, object]:
    """The instance attributes of a described or a live object."""
    found = source.state if isinstance(source, Described) else getattr(source, "__dict__", None)
    return found if isinstance(found, dict) else {}


def field(source: object, name: str, default: object = _REQUIRED) -> Any:
    """An attribute of a described or a live object, with NumPy values made real."""
    if isinstance(source, Described):
        value = attributes(source).get(name, default)
    else:
        value = getattr(source, name, default)
    if value is _REQUIRED:
        raise ValueError(f"its {class_name(source)} has no {name!r}.")
    return real(value)


def real(value: object) -> Any:
    """A described NumPy dtype, scalar or array as the real thing; anything else as it is."""
    if not (isinstance(value, Described) and value.name.startswith("numpy")):
        return value
    kind = class_name(value)
    if kind == "dtype":
        code, order = value.args[0], value.state[1]
        if not re.fullmatch(r"[<>|=][fiub][1248]", order + code):
            raise ValueError("it holds an array that is not numeric.")
        return np.dtype(order + code)
    if kind == "scalar":
        (dtype, content), shape, fortran = value.args, (), False
    elif kind == "_reconstruct":
        _, shape, dtype, fortran, content = value.state
    elif kind == "_frombuffer":
        content, dtype, shape, order = value.args[:4]
        fortran = order == "F"
    else:
        return value
    if isinstance(content, Described) and content.name == "_codecs.encode":  # protocol 2's bytes
        content = content.args[0].encode("latin-1")
    if class_name(dtype) != "dtype":
        raise ValueError("it holds an array without a dtype.")
    flat = np.frombuffer(content, real(dtype))
    if flat.size != math.prod(checked_shape(shape)):
        raise ValueError("it holds an array whose data does not fill its shape.")
    return flat.reshape(shape, order="F" if fortran else "C")


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = [real(size) for size in shape[:33]]
    if len(sizes) > 32 or not all(isinstance(n, int | np.ndarray | np.integer) for n in sizes):
        raise ValueError("it holds a damaged shape.")
    if not all(0 <= n < 1 << 40 for n in sizes):
        raise ValueError("it holds a damaged shape.")
    return tuple(map(int, sizes))
