"""The flags that tell any command how to open its file."""

import dataclasses
from pathlib import Path
from typing import Annotated

import tyro
from torch import nn

from torchnorm.saving.readers import open_file
from torchnorm.saving.saved_file import SavedFile


@dataclasses.dataclass(frozen=True)
class Opening:
    """How to open the file."""

    config: Path | None = None
    """For a robot library's checkpoint: the run's YAML, if that is not found beside it."""
    activation: str | None = None
    """For a checkpoint of rsl_rl without a config: its activation, such as elu."""
    run_code: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Run a TorchScript policy. That is code, so trust it as you would a script."""

    def open(
        self, file: Path, into: nn.Module | None = None, needs_probe: bool = False
    ) -> SavedFile:
        others = {"config": self.config, "activation": self.activation, "runs_code": self.run_code}
        return open_file(file, into, needs_probe, **others)


AS_IT_IS = Opening()
