"""Code that runs at fixed points of training: the user's, saving, the progress bar and logs."""

from __future__ import annotations

import itertools
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from torchnorm import files, options
from torchnorm.envs.source import Episode, Transition
from torchnorm.files import FilePath, archive

if TYPE_CHECKING:
    from torchnorm.training.trainer import Trainer


MOST_CUTS = 0.05  # with more, the whole episodes are only those that the simulator survived


class Callback:
    """Your code at fixed points of training. Override any method, and pass an instance in
    `callbacks`.

    Each method may call `trainer.stop()` or `torchnorm.save(trainer, path)`.

    With several processes, each runs its own callbacks, and `trainer.rank` tells them apart. They
    must save together, so they cannot in `on_episodes`, which comes at different steps in each, or
    in `on_evaluation`, which only rank 0 gets.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Called with the `trainer` at the start of every `learn()`."""

    def on_step(self, trainer: Trainer, step: Transition) -> None:
        """Called after every step of the environments, and after any update that it led to.

        Args:
            trainer: The trainer that is learning.
            step: The step's raw tensors. Reading their values waits for a GPU.
        """

    def on_episodes(self, trainer: Trainer, episodes: Sequence[Episode]) -> None:
        """Called when episodes have ended.

        That is right after their last step, except for a simulator that gives tensors. Its episodes
        are reported just before `on_update`, so that a GPU is not waited for at every step.

        Args:
            trainer: The trainer that is learning.
            episodes: Those that have ended since the last call, oldest first.
        """

    def on_update(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Called after each of PPO's updates, and every 100 gradient steps of the other algorithms.

        Args:
            trainer: The trainer that is learning.
            metrics: Losses and other figures, by their names in TensorBoard.
        """

    def on_evaluation(self, trainer: Trainer, mean_return: float) -> None:
        """Called with the `trainer` and the `mean_return` after each evaluation."""

    def on_end(self, trainer: Trainer) -> None:
        """Called with the `trainer` at the end of every `learn()`, also if it failed."""


class SaveBest(Callback):
    """Saves the agent whenever its return is the best so far. A resumed run remembers the best.

    With `eval_every` it goes by the evaluations, and otherwise by the trainer's `mean_return`.
    It saves nothing if a NaN has cut off an evaluation's episode, or over 5% of those in training.

    Args:
        path: The file for the agent.
        overwrite: Let a new run replace a file that exists.

    Attributes:
        best_return (float): The return of the saved agent.
    """

    def __init__(self, path: files.FilePath, *, overwrite: bool = False) -> None:
        self.best_return = -math.inf
        self._path, self._overwrite = files.resolved(path), options.flag("overwrite", overwrite)

    def on_start(self, trainer: Trainer) -> None:
        """If `trainer` was resumed, read the best return so far from the file."""
        if self.best_return > -math.inf or not self._path.exists():
            return
        content = archive.read(self._path) if trainer.steps else {}
        if archive.is_ours(content) and "best_return" in content:
            self.best_return = content["best_return"]
        elif not self._overwrite:
            raise FileExistsError(f"{self._path} exists. Choose another, or pass overwrite=True.")

    def on_update(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Without evaluations, go by the mean return of `trainer`, if `metrics` show few cuts."""
        if not trainer.config.eval_every and metrics.get("charts/cut_share", 0) <= MOST_CUTS:
            self.on_evaluation(trainer, trainer.mean_return)

    def on_evaluation(self, trainer: Trainer, mean_return: float) -> None:
        """Save the agent of `trainer` if `mean_return` is the best so far."""
        if mean_return > self.best_return and trainer.rank == 0:
            archive.write(
                self._path, {**trainer._state.agent_sections(), "best_return": mean_return}
            )
            self.best_return = mean_return


class SaveCheckpoints(Callback):
    """Saves the whole run at regular intervals, as files `step_<steps>.pt` that `resume` takes.

    Args:
        folder: Where the files go.
        every: The number of steps between two files.
        keep: Keep only the newest so many of the files that this callback wrote. None keeps all.
        overwrite: Let a new run start in a folder that already holds such files.
    """

    def __init__(
        self,
        folder: files.FilePath,
        every: int,
        *,
        keep: int | None = None,
        overwrite: bool = False,
    ) -> None:
        self._folder, self._overwrite = files.resolved(folder), options.flag("overwrite", overwrite)
        self._every = options.count("every", every)
        self._keep = None if keep is None else options.count("keep", keep)
        self._written: list[Path] = []

    def on_start(self, trainer: Trainer) -> None:
        """Refuse a folder with another run's checkpoints, unless `trainer` was resumed."""
        if not (trainer.steps or self._overwrite) and any(self._folder.glob("step_*.pt")):
            raise FileExistsError(
                f"{self._folder} holds checkpoints. Choose another, or pass overwrite=True."
            )

    def on_step(self, trainer: Trainer, step: Transition) -> None:
        """Save `trainer` if a file is due. `step` is not used."""
        if trainer.has_just_passed(self._every):
            self._written.append(self._folder / f"step_{trainer.steps:09d}.pt")
            trainer._save(self._written[-1])
            if self._keep and len(self._written) > self._keep and trainer.rank == 0:
                self._written.pop(0).unlink(missing_ok=True)  # the user may have moved it


class ProgressBar(Callback):
    def __init__(self, goal: int) -> None:
        self._goal = goal
        self._shown: dict[str, str] = {}

    def on_start(self, trainer: Trainer) -> None:
        pause = 0.2 if sys.stderr.isatty() else 10
        self._bar = tqdm(initial=trainer.steps, total=self._goal, unit="step", mininterval=pause)

    def on_step(self, trainer: Trainer, step: Transition) -> None:
        self._bar.update(trainer.steps - self._bar.n)

    def on_episodes(self, trainer: Trainer, episodes: Sequence[Episode]) -> None:
        self._show("mean_return", trainer.mean_return)

    def on_evaluation(self, trainer: Trainer, mean_return: float) -> None:
        self._show("eval_return", mean_return)

    def _show(self, name: str, value: float) -> None:
        self._shown[name] = f"{value:.1f}"
        self._bar.set_postfix(self._shown, refresh=False)

    def on_end(self, trainer: Trainer) -> None:
        self._bar.close()


class TensorBoard(Callback):
    def __init__(self, log_dir: FilePath, total_envs: int) -> None:
        self._log_dir, self._total_envs = log_dir, total_envs

    def on_start(self, trainer: Trainer) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("log_dir needs TensorBoard: pip install tensorboard") from error
        # Hides what an interrupted run logged after its last checkpoint.
        first_step = trainer.steps + 1 if trainer.steps else None
        self._writer = SummaryWriter(str(self._log_dir), purge_step=first_step)

    def on_episodes(self, trainer: Trainer, episodes: Sequence[Episode]) -> None:
        """Those that ended in one step are logged as their mean."""
        for steps_ago, group in itertools.groupby(episodes, lambda episode: episode.steps_ago):
            together, step = list(group), trainer.steps - steps_ago * self._total_envs
            for name, field in (("return", "total_reward"), ("length", "length")):
                mean = statistics.fmean(getattr(episode, field) for episode in together)
                self._writer.add_scalar(f"charts/episodic_{name}", mean, step)
        self._writer.add_scalar("charts/mean_return", trainer.mean_return, trainer.steps)

    def on_update(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "charts/mean_return":
                self._writer.add_scalar(name, value, trainer.steps)

    def on_evaluation(self, trainer: Trainer, mean_return: float) -> None:
        self._writer.add_scalar("charts/eval_return", mean_return, trainer.steps)

    def on_end(self, trainer: Trainer) -> None:
        self._writer.close()
