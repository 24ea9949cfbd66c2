"""Tensors that stay at one address, so that a CUDA graph can be replayed on them."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from torchnorm._compat.torch_internals import copy_each, mark_static

T = TypeVar("T")


def mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` is a tensor or None, or dicts, lists and tuples of these."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if tree is None:
        return None
    items = [mapped(function, item) for item in tree]
    return type(tree)(items) if type(tree) in (list, tuple) else type(tree)(*items)


def tensors_in(tree: object) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, tree)
    return found


def cloned(tree: T) -> T:
    copy: T = mapped(lambda tensor: tensor.clone(), tree)
    return copy


class Held(Generic[T]):
    """A variable for tensors. If it `is_static`, a new value is copied into the old one.

    A graph may set it, once it has a value of the same shapes.
    """

    value: T

    def __init__(self, is_static: bool) -> None:
        self.is_static = is_static
        self._tensors: list[Tensor] = []

    def set(self, value: T) -> T:
        if not self.is_static:
            self.value = value
        elif is_compiling() or _shapes(self._tensors) == _shapes(tensors_in(value)):
            copy_each(self._tensors, tensors_in(value))
        else:
            self.value = cloned(value)
            self._tensors = tensors_in(self.value)
            mark_static(self._tensors)
        return self.value


def _shapes(tensors: list[Tensor]) -> list[object]:
    return [tensor.shape for tensor in tensors]


class _WithoutGraphs(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_without_graphs(value: T) -> T:
    """Makes a deep copy, also of a module that still holds results of training."""
    with _WithoutGraphs():
        return copy.deepcopy(value)
