"""The progress bar and TensorBoard logs."""

import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from torchnorm.envs.source import Episode, Transition
from torchnorm.files import FilePath
from torchnorm.training._callbacks import Callback


class ProgressBar(Callback):
    def __init__(self, goal: int) -> None:
        self._goal = goal
        self._shown: dict[str, str] = {}

    def on_start(self, trainer: Any) -> None:
        pause = 0.2 if sys.stderr.isatty() else 10
        self._bar = tqdm(initial=trainer.steps, total=self._goal, unit="step", mininterval=pause)

    def on_step(self, trainer: Any, step: Transition) -> None:
        self._bar.update(trainer.steps - self._bar.n)

    def on_episodes(self, trainer: Any, episodes: Sequence[Episode]) -> None:
        self._show("mean_return", trainer.mean_return)

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        self._show("eval_return", mean_return)

    def _show(self, name: str, value: float) -> None:
        self._shown[name] = f"{value:.1f}"
        self._bar.set_postfix(self._shown, refresh=False)

    def on_end(self, trainer: Any) -> None:
        self._bar.close()


class TensorBoard(Callback):
    def __init__(self, log_dir: FilePath, total_envs: int) -> None:
        self._log_dir, self._total_envs = log_dir, total_envs

    def on_start(self, trainer: Any) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("log_dir needs TensorBoard: pip install tensorboard") from error
        # Hides what an interrupted run logged after its last checkpoint.
        first_step = trainer.steps + 1 if trainer.steps else None
        self._writer = SummaryWriter(str(self._log_dir), purge_step=first_step)

    def on_episodes(self, trainer: Any, episodes: Sequence[Episode]) -> None:
        """Those that ended in one step are logged as their mean."""
        for steps_ago, group in itertools.groupby(episodes, lambda episode: episode.steps_ago):
            together, step = list(group), trainer.steps - steps_ago * self._total_envs
            for name, field in (("return", "total_reward"), ("length", "length")):
                mean = statistics.fmean(getattr(episode, field) for episode in together)
                self._writer.add_scalar(f"charts/episodic_{name}", mean, step)
        self._writer.add_scalar("charts/mean_return", trainer.mean_return, trainer.steps)

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "charts/mean_return":
                self._writer.add_scalar(name, value, trainer.steps)

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        self._writer.add_scalar("charts/eval_return", mean_return, trainer.steps)

    def on_end(self, trainer: Any) -> None:
        self._writer.close()
