"""Code that runs at fixed points of training."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torchnorm import files, options
from torchnorm.envs.source import Episode, Transition
from torchnorm.files import archive


class Callback:
    """Override any of these methods, and pass an instance in a trainer's `callbacks`.

    Each may call `trainer.stop()` or `torchnorm.save(trainer, path)`. With several processes,
    every rank runs its callbacks, and `trainer.rank` tells them apart. They cannot save the run in
    `on_episodes`, which comes at different steps, or in `on_evaluation`, which only rank 0 has.
    """

    def on_start(self, trainer: Any) -> None:
        """At the start of every `learn()`."""

    def on_step(self, trainer: Any, step: Transition) -> None:
        """After every step, and any update that it led to. Reading `step` makes a GPU wait."""

    def on_episodes(self, trainer: Any, episodes: Sequence[Episode]) -> None:
        """Those that have ended: at once on the host, and once a cycle for a tensor simulator."""

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Once a cycle: after each of PPO's updates, or every 100 gradient steps of the others."""

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        """After each evaluation that `eval_every` asks for."""

    def on_end(self, trainer: Any) -> None:
        """At the end of every `learn()`, also if it failed."""


class SaveBest(Callback):
    """Saves the agent whenever its return is the best so far, also across resumes.

    The return is the evaluation's with `eval_every`, and otherwise the trainer's `mean_return`.

    Args:
        path: The file for the agent.
        overwrite: Let a new run replace a file that exists.
    """

    def __init__(self, path: files.FilePath, *, overwrite: bool = False) -> None:
        self.best_return = -math.inf
        self._path, self._overwrite = files.resolved(path), overwrite

    def on_start(self, trainer: Any) -> None:
        if self.best_return > -math.inf or not self._path.exists():
            return
        content: Any = archive.read(self._path) if trainer.steps else None
        if archive.is_ours(content) and "best_return" in content:
            self.best_return = content["best_return"]
        elif not self._overwrite:
            raise FileExistsError(f"{self._path} exists. Choose another, or pass overwrite=True.")

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        if not trainer.config.eval_every:
            self.on_evaluation(trainer, trainer.mean_return)

    def on_evaluation(self, trainer: Any, mean_return: float) -> None:
        if mean_return > self.best_return and trainer.rank == 0:
            archive.write(self._path, {**trainer.agent_sections(), "best_return": mean_return})
            self.best_return = mean_return


class SaveCheckpoints(Callback):
    """Saves the whole run as `step_<steps>.pt`, from which `resume` goes on.

    Args:
        folder: Where the files go.
        every: Steps between two files.
        keep: Delete all but this many of the files that this callback wrote. None keeps all.
        overwrite: Let a new run start in a folder that holds such files.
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
        if not (trainer.steps or self._overwrite) and any(self._folder.glob("step_*.pt")):
            raise FileExistsError(
                f"{self._folder} holds checkpoints. Choose another, or pass overwrite=True."
            )

    def on_step(self, trainer: Any, step: Transition) -> None:
        if trainer.has_just_passed(self._every):
            self._written.append(self._folder / f"step_{trainer.steps:09d}.pt")
            trainer.write_run(self._written[-1])
            if self._keep and len(self._written) > self._keep and trainer.rank == 0:
                os.remove(self._written.pop(0))
