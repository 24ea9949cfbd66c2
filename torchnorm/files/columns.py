"""Stores many small items, such as a deque of transitions, as a few arrays.

Items of one form make a group, and a group of records has a column for each of their fields.
"""

import collections
import itertools
import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Column = tuple[np.ndarray, tuple[tuple[Any, ...], ...]]  # each item's group, and the groups
_MOST_BYTES_IN_AN_ITEM = 1 << 16
_SCALAR_FORMS = {float: ("floats",)} | dict.fromkeys((bool, int, str, type(None)), ("json",))


class NoColumn(Exception):
    """An item is large, or of a kind that must be stored by itself."""


def to_column(items: Iterable[object]) -> Column:
    groups: dict[tuple[Hashable, ...], tuple[int, list[object]]] = {}
    numbers = []
    for item in items:
        form = _SCALAR_FORMS.get(type(item)) or _form_of(item)
        number, members = groups.get(form) or groups.setdefault(form, (len(groups), []))
        numbers.append(number)
        members.append(item)
    packed = tuple(_packed(form, members) for form, (_, members) in groups.items())
    return np.array(numbers, np.min_scalar_type(len(groups))), packed


def _form_of(item: Any) -> tuple[Hashable, ...]:
    """Gives what the items of one group have in common."""
    kind = type(item)
    if kind in (tuple, list):
        return kind.__name__, len(item)
    if kind is dict and all(type(key) is str for key in item):
        return "dict", tuple(item)
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return "named tuple", (kind.__name__, tuple(item._fields))
    if kind is np.ndarray or isinstance(item, np.generic):
        if item.dtype.kind in "biufc" and item.nbytes <= _MOST_BYTES_IN_AN_ITEM:
            return "arrays" if kind is np.ndarray else "scalars", item.dtype, item.shape
    elif kind is Tensor and item.layout == torch.strided:
        is_dense = not (item.is_quantized or item.is_nested or item.is_meta)
        if is_dense and item.nbytes <= _MOST_BYTES_IN_AN_ITEM:
            return "tensors", item.dtype, item.shape, item.device
    raise NoColumn


def _packed(form: tuple[Any, ...], members: list[Any]) -> tuple[object, ...]:
    match kind := form[0]:
        case "floats":
            return kind, np.array(members)
        case "json":
            return kind, json.dumps(members).encode()
        case "arrays" | "scalars":
            return kind, np.array(members, form[1])
        case "tensors":
            with torch.no_grad():
                return kind, torch.stack(members)
    rows = map(dict.values, members) if kind == "dict" else members
    if len(members) < len(members[0]):  # a few long rows would make many short columns
        return kind, form[1], "rows", tuple(map(to_column, rows))
    return kind, form[1], "columns", tuple(map(to_column, zip(*rows, strict=True)))


def from_column(column: Column) -> list[Any]:
    numbers, packed = column
    groups = [iter(_unpacked(*group)) for group in packed]
    return [next(groups[number]) for number in numbers.tolist()]


def _unpacked(kind: str, content: Any, *records: Any) -> Iterable[object]:
    match kind:
        case "floats":
            return list(content.tolist())
        case "json":
            return list(json.loads(content))
        case "scalars":
            return list(content)
        case "arrays":
            return map(np.array, content, itertools.repeat(content.dtype))
        case "tensors":
            return map(torch.clone, content)
    rows = _rows(*records)
    if kind == "dict":
        return (dict(zip(content, row, strict=True)) for row in rows)
    if kind == "named tuple":
        return itertools.starmap(collections.namedtuple(*content, rename=True), rows)
    return map({"tuple": tuple, "list": list}[kind], rows)


def _rows(layout: str, columns: Sequence[Column]) -> Iterator[Sequence[object]]:
    if layout == "rows":
        return map(from_column, columns)
    return zip(*map(from_column, columns), strict=True) if columns else itertools.repeat(())
