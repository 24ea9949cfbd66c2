"""What a normalizer had learned when the ranks last agreed, which `sync` must not count again."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchnorm._compat.torch_internals import write_count
from torchnorm.normalizers.inputs import is_compiling

if TYPE_CHECKING:
    from torchnorm.normalizers.base import Normalizer


class SharedHistory:
    """Also notices, by torch's version counters, when something else has written the buffers."""

    def __init__(self, norm: "Normalizer") -> None:
        self._owner = weakref.ref(norm)  # a cycle would keep GPU memory until the next collection
        self._statistics: dict[str, Tensor] | None = None  # None before anything is shared
        self._settings: Tensor | None = None  # the buffer and its version, as we left them
        self._settings_version = 0

    @property
    def _norm(self) -> "Normalizer":
        norm = self._owner()
        assert norm is not None
        return norm

    def statistics(self) -> dict[str, Tensor]:
        """On the CPU, where ranks are pooled."""
        if self._statistics:
            return {name: value.cpu() for name, value in self._statistics.items()}
        blank, like = self._norm._LEARNED, self._norm.running_count
        return {name: torch.full_like(like, blank[name], device="cpu") for name in blank}

    def mark(self) -> None:
        """Record that all ranks share what the normalizer holds now."""
        with torch.inference_mode(False):
            self.restore(
                {name: self._norm.get_buffer(name).clone() for name in self._norm._LEARNED}
            )

    def restore(self, statistics: dict[str, Tensor] | None) -> None:
        self._statistics = statistics
        self.stamp()

    def follow_device(self) -> None:
        """A module that has left a GPU must keep no memory there."""
        if self._statistics:
            device = self._norm.settings.device
            is_lost = any(value.is_meta for value in self._statistics.values())
            with torch.inference_mode(False):
                shared = self._statistics.items()
                self._statistics = None if is_lost else {n: v.to(device) for n, v in shared}

    def stamp(self) -> None:
        self._settings = self._norm.settings
        self._settings_version = write_count(self._settings)

    def is_overwritten(self) -> bool:
        """Whether a whole state was copied in. That writes `settings`, which no kernel does."""
        settings = self._norm.settings
        return settings is not self._settings or write_count(settings) != self._settings_version

    @contextlib.contextmanager
    def own_write(self) -> Iterator[None]:
        """Around our own changes to `settings`, which `is_overwritten` must not count."""
        untouched = not is_compiling() and not self.is_overwritten()
        yield
        if untouched:
            self.stamp()
