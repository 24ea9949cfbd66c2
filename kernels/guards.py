"""What a fused policy assumes of its module, as conditions to check at every call."""

import sys
from collections.abc import Hashable
from typing import Any

from torch import Tensor

MISSING = object()  # what a guard expects of a key that its table does not have


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.is_contiguous(), tensor.dtype


class Guards:
    """Each method reads something, and notes that it must stay so. `numba_guards` is the twin.

    They keep alive all that they name, so no other object or memory can take its address.
    """

    def __init__(self) -> None:
        self.items: dict[tuple[int, Hashable], tuple[dict[Any, Any], Hashable, object]] = {}
        self.sizes: dict[int, tuple[dict[Any, Any], int]] = {}
        self.lists: dict[int, tuple[list[Any], tuple[Any, ...]]] = {}
        self.types: dict[int, tuple[object, type]] = {}
        self.tensors: dict[int, tuple[Tensor, tuple[object, ...]]] = {}
        self._storages: list[object] = []
        self._entered: dict[int, object] = {}  # by `contents`, since a container may hold itself

    def item(self, table: dict[Any, Any], key: Hashable) -> Any:
        """Returns `table.get(key)`. The key must keep the same object, or stay missing."""
        key = sys.intern(key) if type(key) is str else key  # as the table's own key mostly is
        self.items[id(table), key] = table, key, table.get(key, MISSING)
        return table.get(key)

    def size(self, table: dict[Any, Any]) -> int:
        self.sizes[id(table)] = table, len(table)
        return len(table)

    def contents(self, value: object) -> None:
        """Dicts and lists must keep their items, at any depth. Other values are passed over."""
        if not isinstance(value, dict | list | tuple) or id(value) in self._entered:
            return
        self._entered[id(value)] = value
        if isinstance(value, dict):
            self.size(value)
            items = tuple(self.item(value, key) for key in value)
        else:
            items = tuple(value)
        if isinstance(value, list):
            self.lists[id(value)] = value, items
        for item in items:
            self.contents(item)

    def type_of(self, thing: object) -> type:
        self.types[id(thing)] = thing, type(thing)
        return type(thing)

    def memory_of(self, tensor: Tensor) -> None:
        """The tensor must keep its address, shape and dtype, and stay contiguous or not."""
        self.tensors[id(tensor)] = tensor, _layout(tensor)
        self._storages.append(tensor.untyped_storage())

    def include(self, other: "Guards") -> None:
        self.items |= other.items
        self.sizes |= other.sizes
        self.lists |= other.lists
        self.types |= other.types
        self.tensors |= other.tensors
        self._storages += other._storages

    def hold(self) -> bool:
        """Whether everything is still as it was read."""
        # Plain loops, which take half the time of `all`.
        for table, key, value in self.items.values():
            if table.get(key, MISSING) is not value:
                return False
        for table, size in self.sizes.values():
            if len(table) != size:
                return False
        for now, before in self.lists.values():
            if [*map(id, now)] != [*map(id, before)]:
                return False
        for thing, kind in self.types.values():
            if type(thing) is not kind:
                return False
        return not self.tensors or self.tensors_stayed()

    def tensors_stayed(self) -> bool:
        return all(_layout(tensor) == layout for tensor, layout in self.tensors.values())
