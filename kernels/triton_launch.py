"""Launches one Triton kernel again and again, without Triton's search for it each time."""

from typing import Any

import torch
import triton
from torch import Tensor

# `tests/kernels/test_launch.py` has been run on these. Any other takes the ordinary launch.
CHECKED_VERSIONS = {(3, 0), (3, 3), (3, 6), (3, 8), (3, 9)}
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

Grid = tuple[int, int, int]


def ordinary_launch(kernel: Any, grid: Grid, arguments: tuple[object, ...]) -> Any:
    """Gives the compiled kernel, or None in the interpreter."""
    return kernel[grid](*arguments)


class Launch:
    """A call passes the kernel's first arguments. Their dtypes never change, but addresses do."""

    def __init__(
        self, kernel: Any, grid: tuple[int, int], device: torch.device, *rest: object
    ) -> None:
        self._kernel, self._grid, self._rest = kernel, (*grid, 1), rest
        self._index = device.index if device.type == "cuda" else None
        self._runners: dict[tuple[bool | None, ...], Any] = {}  # by alignment
        self._runners_rest = rest

    def __call__(self, *tensors: Tensor | None) -> None:
        """Run on the plan's device and its current stream."""
        if self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):
                return self(*tensors)
        if self._runners and (runner := self._runners.get(_alignment(tensors))):
            runner(*tensors, *self._runners_rest)
            return
        compiled = ordinary_launch(self._kernel, self._grid, (*tensors, *self._rest))
        # On AMD's GPUs, Triton also compiles for the size of each tensor's storage.
        if compiled and VERSION in CHECKED_VERSIONS and compiled.metadata.target.backend == "cuda":
            if VERSION < (3, 3):  # constants, which come last, were not passed yet
                constants = sum(parameter.is_constexpr for parameter in self._kernel.params)
                self._runners_rest = self._rest[:-constants]
            self._runners[_alignment(tensors)] = compiled[self._grid]


def _alignment(tensors: tuple[Tensor | None, ...]) -> tuple[bool | None, ...]:
    """Code that was compiled for aligned pointers loads whole vectors, and faults on others."""
    return tuple([None if t is None else t.data_ptr() % 16 == 0 for t in tensors])
