"""`SavedFile`: a file as every tool sees it, whose parts are read on demand."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from torchnorm.importers.robots.runs import GivenConfig
from torchnorm.info.policy_info import PolicyInfo

Summary = dict[str, object]  # what `inspect` shows, as plain data


@dataclasses.dataclass(frozen=True)
class OpenOptions:
    """What a reader is told besides the file."""

    into: nn.Module | None = None  # to fill, in place of building an agent
    needs_probe: bool = False  # else one that cannot be used is left out, with a warning
    config: GivenConfig = None
    activation: str | None = None
    runs_code: bool = False  # that of TorchScript

    def for_an_importer(self) -> dict[str, Any]:
        given = {"config": self.config, "activation": self.activation}
        return {name: value for name, value in given.items() if value is not None}

    def require_none_for_an_importer(self) -> None:
        for name in self.for_an_importer():
            raise ValueError(
                f"only a checkpoint of rsl_rl, skrl or rl_games takes {name}= or --{name}, and "
                "this is none. Leave it out."
            )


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
