"""The loop of every algorithm: step, learn, report, save."""

import contextlib
import math
import statistics
import time
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchnorm.envs.source import DIVERGED
from torchnorm.training._reporting import ProgressBar, TensorBoard
from torchnorm.training._run import Run
from torchnorm.training._signals import deferred_signals, exit_for

Self = TypeVar("Self", bound="Trainer")
_STOP_REQUEST = 1 << 10  # above every signal's number


class Trainer(Run):
    def learn(self: Self, steps: int | None = None) -> Self:
        """Train, and return the trainer. Several short calls give the same run as one long call.

        Ctrl-C, SIGTERM and SIGHUP finish the step, save to `out`, and then take their usual effect.

        Args:
            steps: How many more steps to take, summed over all environments. By default all that
                remain until `total_timesteps`.
        """
        goal, self._wants_to_stop = self._next_goal(steps), False
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(deferred_signals())
            if (out := self.parts.out) is not None:
                self.parts.ranks.on_first(lambda: stack.enter_context(out.locked()))
            stack.enter_context(self.parts.randomness.forked())
            stack.enter_context(torch.inference_mode(False))  # which also enables gradients
            if self._mid_step:
                self._restart_episodes("The last step failed")
            self._start_callbacks(stack, goal)
            self._save_to_out()  # an unwritable file fails before any training
            self._goal = goal
            try:
                with self.parts.algorithm.collecting():
                    reason = self._run(signals)
            finally:
                self._goal = min(self._goal, self.steps)
            self._report_episodes()
            self._save_to_out()
        if signal := reason % _STOP_REQUEST or max(signals, default=0):
            raise exit_for(signal)
        return self

    def stop(self) -> None:
        """Make `learn` save and return after this step. Call it from a callback."""
        self._wants_to_stop = True

    def _run(self, signals: list[int]) -> int:
        """Returns 0, or why it stopped early: a signal's number, `_STOP_REQUEST`, or their sum."""
        source, algorithm, ranks = self.parts.source, self.parts.algorithm, self.parts.ranks
        config, reason, metrics = self.config, 0, None
        randomness, is_stock = self.parts.randomness, self.agent.is_stock()
        self._cycle_start = self.steps, time.perf_counter()
        while self.steps < self._goal:
            # Ranks get a signal at different steps, and can agree only where they meet anyway.
            if ranks.size == 1 or metrics:
                wish = max(signals, default=0) + _STOP_REQUEST * self._wants_to_stop
                if reason := ranks.largest(wish):
                    break
            self._restart_if_disturbed()
            self._mid_step, metrics = True, None
            randomness.seed(self.steps)
            obs = source.observation()
            with randomness.for_networks(is_stock):
                action = algorithm.act(obs)
            step = source.step(action)
            algorithm.record(step)
            self.parts.recorder.record(step)
            self.steps += self._total_envs
            if algorithm.is_due(self.steps):
                learned_steps = self.steps - algorithm.unlearned_steps()
                with randomness.for_networks(is_stock):
                    metrics = algorithm.update(learned_steps / config.total_timesteps)
            self._mid_step = False
            if self.has_just_passed(config.eval_every) and ranks.rank == 0:
                self._evaluate()
            if metrics or source.is_on_host():
                self._report_episodes()
            if metrics:
                self._notify("on_update", self._read_metrics(metrics))
            self._notify("on_step", step)
            if self.has_just_passed(config.checkpoint_every):
                self._save_to_out()
        return reason

    def _next_goal(self, steps: int | None) -> int:
        total, algorithm = self.config.total_timesteps, self.parts.algorithm
        if steps is not None and (steps < 0 or steps % 1):
            raise ValueError(f"steps must be an integer, 0 or more, got {steps!r}")
        if steps is not None and algorithm.anneals() and self._goal + steps > total:
            raise ValueError(
                f"The learning rate reaches 0 at total_timesteps={total}, and {steps} more steps "
                f"would end at {self._goal + steps}. Raise total_timesteps."
            )
        goal = max(total, self._goal) if steps is None else self._goal + int(steps)
        if (needed := algorithm.steps_before_learning()) > max(goal, total):
            warnings.warn(
                f"This run is too short to learn anything: the first gradient step comes after "
                f"{needed} steps, and total_timesteps is {total}.",
                stacklevel=3,
            )
        return goal

    def _start_callbacks(self, stack: contextlib.ExitStack, goal: int) -> None:
        self._listeners = list(self._callbacks)
        if self._log_dir is not None and self.rank == 0:
            self._listeners.append(TensorBoard(self._log_dir, self._total_envs))
        if self._progress and self.rank == 0:
            self._listeners.append(ProgressBar(goal))
        for listener in self._listeners:
            listener.on_start(self)
            stack.callback(listener.on_end, self)

    def _notify(self, event: str, news: Any) -> None:
        self._in_unshared_callback = (
            event in ("on_episodes", "on_evaluation") and self.parts.ranks.size > 1
        )
        try:
            for listener in self._listeners:
                getattr(listener, event)(self, news)
        finally:
            self._in_unshared_callback = False

    def _report_episodes(self) -> None:
        self._collect_episodes()
        if self._unreported:
            episodes, self._unreported = self._unreported, []
            self._notify("on_episodes", episodes)

    def _read_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Reads them in one transfer, with a check for NaN weights, which discrete actions hide."""
        tensors = [self._weights_are_finite(), *metrics.values()]
        is_finite, *values = torch.stack([tensor.double() for tensor in tensors]).tolist()
        if not is_finite:
            raise RuntimeError(f"The weights hold NaN or infinity. {DIVERGED}")
        (steps, start), now = self._cycle_start, time.perf_counter()
        self._cycle_start = self.steps, now
        return {
            **dict(zip(metrics, values, strict=True)),
            "charts/mean_return": self.mean_return,
            "charts/mean_length": statistics.fmean(self._recent_lengths or [math.nan]),
            "charts/skipped_steps": self.skipped_steps,
            "charts/steps_per_second": (self.steps - steps) / (now - start),
        }

    def _evaluate(self) -> None:
        mean_return = self._evaluator.mean_return(self.agent, self.config.eval_episodes)
        self.evaluations.append((self.steps, mean_return))
        self._notify("on_evaluation", mean_return)

    def _save_to_out(self) -> None:
        if self.parts.out is not None:
            self.write_run(self.parts.out.path, to_out=True)
