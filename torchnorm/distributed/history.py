"""What a normalizer had learned when the ranks last agreed, which `sync` must not count again."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchnorm.inputs import is_compiling

if TYPE_CHECKING:
    from torchnorm.normalizer import Normalizer


class SharedHistory:
    """Also notices, by torch's version counters, when something else has written the buffers."""

    def __init__(self, norm: "Normalizer") -> None:
        self._owner = weakref.ref(norm)  # a cycle would keep GPU memory until the next collection
        self._statistics: dict[str, Tensor] | None = None  # None before anything is shared
        self._stamps: dict[str, tuple[Tensor, int]] = {}  # buffers and versions, as we left them

    @property
    def _norm(self) -> "Normalizer":
        norm = self._owner()
        assert norm is not None
        return norm

    def statistics(self) -> dict[str, Tensor]:
        """On the CPU, where ranks are pooled."""
        shared = self._statistics or self._norm.blank_buffers()
        return {name: value.cpu() for name, value in shared.items()}

    def mark(self) -> None:
        """All that the normalizer holds now is shared."""
        with torch.inference_mode(False):
            self.restore({name: b.clone() for name, b in self._norm.learned_buffers().items()})

    def restore(self, statistics: dict[str, Tensor] | None) -> None:
        self._statistics = statistics
        self.stamp("settings")

    def stamp(self, name: str) -> None:
        buffer = self._norm.get_buffer(name)
        self._stamps[name] = buffer, 0 if buffer.is_inference() else buffer._version

    def is_written(self, name: str) -> bool:
        """Since the stamp. No kernel writes `settings`, so there it betrays a copy of all state."""
        buffer, version = self._stamps.get(name, (None, 0))
        if buffer is None or buffer is not self._norm.get_buffer(name):
            return True
        return not buffer.is_inference() and buffer._version != version

    @contextlib.contextmanager
    def own_write(self) -> Iterator[None]:
        """A change of settings, or a move, which must not be taken for a copy of all state."""
        untouched = not is_compiling() and not self.is_written("settings")
        yield
        if untouched:
            self.stamp("settings")
