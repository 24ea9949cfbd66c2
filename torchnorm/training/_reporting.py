"""The progress bar and TensorBoard logs."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from torchnorm.files import FilePath


class Reporter:
    def __init__(self, start: int, stop: int, progress: bool, log_dir: FilePath | None) -> None:
        self._writer: Any = None
        if log_dir is not None:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise ImportError("log_dir needs TensorBoard: pip install tensorboard") from error
            # Hides what an interrupted run logged after its last checkpoint.
            self._writer = SummaryWriter(str(log_dir), purge_step=start + 1 if start else None)
        pause = 0.2 if sys.stderr.isatty() else 10
        self._bar = tqdm(
            initial=start, total=stop, unit="step", disable=not progress, mininterval=pause
        )
        self._shown: dict[str, str] = {}

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Tensors are read only if there is a log, so that a GPU need not wait."""
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(name, float(value), step)

    def show(self, step: int, name: str, value: float) -> None:
        self._shown[name] = f"{value:.1f}"
        self._bar.set_postfix(self._shown, refresh=False)
        self.log(step, {f"charts/{name}": value})

    def close(self) -> None:
        self._bar.close()
        if self._writer is not None:
            self._writer.close()
