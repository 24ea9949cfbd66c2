"""Code that runs at fixed points of training."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torchnorm import files, options
from torchnorm.envs.source import Episode, Transition
from torchnorm.files import archive


class Callback:
    """Your code at fixed points of training. Override any method, and pass an instance in
    `callbacks`.

    Each method may call `trainer.stop()` or `torchnorm.save(trainer, path)`.

    With several processes, each runs its own callbacks, and `trainer.rank` tells them apart. They
    must save together, so they cannot in `on_episodes`, which comes at different steps in each, or
    in `on_evaluation`, which only rank 0 gets.
    """

    def on_start(self, trainer: Any) -> None:
        """Called with the `trainer` at the start of every `learn()`."""

    def on_step(self, trainer: Any, step: Transition) -> None:
        """Called after every step of the environments, and after any update that it led to.

        Args:
            trainer: The trainer that is learning.
            step: The step's raw tensors. Reading their values waits for a GPU.
        """

    def on_episodes(self, trainer: Any, episodes: Sequence[Episode]) -> None:
        """Called when episodes have ended.

        That is right after their last step, except for a simulator that gives tensors. Its episodes
        are reported just before `on_update`, so that a GPU is not waited for at every step.

        Args:
            trainer: The trainer that is learning.
            episodes: Those that have ended since the last call, oldest first.
        """

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called after each of PPO's updates, and every 100 gradient steps of the other algorithms.

        Args:
            trainer: The trainer that is learning.
            metrics: Losses and other figures, by their names in TensorBoard.
        """

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        """Called with the `trainer` and the `mean_return` after each evaluation."""

    def on_end(self, trainer: Any) -> None:
        """Called with the `trainer` at the end of every `learn()`, also if it failed."""


class SaveBest(Callback):
    """Saves the agent whenever its return is the best so far. A resumed run remembers the best.

    With `eval_every` it goes by the evaluations, and otherwise by the trainer's `mean_return`.

    Args:
        path: The file for the agent.
        overwrite: Let a new run replace a file that exists.

    Attributes:
        best_return (float): The return of the saved agent.
    """

    def __init__(self, path: files.FilePath, *, overwrite: bool = False) -> None:
        self.best_return = -math.inf
        self._path, self._overwrite = files.resolved(path), overwrite

    def on_start(self, trainer: Any) -> None:
        """If `trainer` was resumed, read the best return so far from the file."""
        if self.best_return > -math.inf or not self._path.exists():
            return
        content: Any = archive.read(self._path) if trainer.steps else None
        if archive.is_ours(content) and "best_return" in content:
            self.best_return = content["best_return"]
        elif not self._overwrite:
            raise FileExistsError(f"{self._path} exists. Choose another, or pass overwrite=True.")

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Without evaluations, go by the mean return of `trainer`. `metrics` is not used."""
        if not trainer.config.eval_every:
            self.on_evaluation(trainer, trainer.mean_return)

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        """Save the agent of `trainer` if `mean_return` is the best so far."""
        if mean_return > self.best_return and trainer.rank == 0:
            archive.write(self._path, {**trainer.agent_sections(), "best_return": mean_return})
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
        self._folder, self._overwrite = files.resolved(folder), overwrite
        self._every = options.number("every", every, whole=True)
        self._keep = None if keep is None else options.number("keep", keep, whole=True)
        self._written: list[files.FilePath] = []

    def on_start(self, trainer: Any) -> None:
        """Refuse a folder with another run's checkpoints, unless `trainer` was resumed."""
        if not (trainer.steps or self._overwrite) and any(self._folder.glob("step_*.pt")):
            raise FileExistsError(
                f"{self._folder} holds checkpoints. Choose another, or pass overwrite=True."
            )

    def on_step(self, trainer: Any, step: Transition) -> None:
        """Save `trainer` if a file is due. `step` is not used."""
        if trainer.has_just_passed(self._every):
            self._written.append(self._folder / f"step_{trainer.steps:09d}.pt")
            trainer.write_run(self._written[-1])
            if self._keep and len(self._written) > self._keep and trainer.rank == 0:
                os.remove(self._written.pop(0))
