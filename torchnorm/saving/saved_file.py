"""`SavedFile`: a file that has been read once, as every tool sees it."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from torchnorm.info.policy_info import PolicyInfo

Summary = dict[str, object]  # what `inspect` shows, as plain data


class SavedFile(abc.ABC):
    """`open_file` makes one. Its parts are built when they are first asked for."""

    @property
    @abc.abstractmethod
    def module(self) -> nn.Module:
        """The file's agent, or the module that it has filled. Raises if there is neither."""

    @property
    @abc.abstractmethod
    def module_if_any(self) -> nn.Module | None:
        """The module, or None if it cannot be built and `info` is of use without it."""

    @property
    @abc.abstractmethod
    def info(self) -> PolicyInfo:
        """What the file knows about its policy and that one's environment."""

    @property
    def why_not_comparable(self) -> str | None:
        """Why its policy cannot be compared with its probe's actions, if so."""
        return None

    def for_diagnosis(self) -> tuple[nn.Module | None, PolicyInfo]:
        """Gives what a log can be compared with."""
        return self.module_if_any, self.info

    def load(self) -> nn.Module:
        """Gives what `torchnorm.load` returns."""
        return self.module

    def restoring_loop(self, state: dict[Any, Any]) -> contextlib.AbstractContextManager[None]:
        """Fills `state` with a training loop's saved entries, unless the block fails."""
        raise TypeError("Only a file from torchnorm.save has a loop's state. Leave out state=.")

    @abc.abstractmethod
    def summary(self) -> Summary:
        """Describes the file for `inspect`."""

    @abc.abstractmethod
    def importer(self, only_statistics: bool) -> Callable[..., nn.Module]:
        """Gives the function that turns it into an agent, or else into normalizers."""
