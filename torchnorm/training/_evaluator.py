"""Evaluation during training."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from torchnorm.envs.protocols import core_of, is_batched
from torchnorm.evaluate import evaluate

EVALUATION_SEED = 1 << 31  # training episodes' seeds are all below it


class Evaluator:
    """A single environment is made anew each time. A batch is costly to make, and is kept."""

    def __init__(self, env_fn: Callable[[], Any], in_training: list[Any]) -> None:
        self._env_fn, self._in_training = env_fn, in_training
        self._batch: Any = None

    def mean_return(self, agent: Any, episodes: int) -> float:
        env = self._env_fn() if self._batch is None else self._batch
        if any(core_of(env) is core_of(other) for other in self._in_training):
            raise ValueError("eval_env_fn must give another environment than the one in training.")
        self._batch = env if is_batched(env) else None
        closing = contextlib.closing(env) if self._batch is None else contextlib.nullcontext()
        with closing, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*have seen no data")  # before PPO's first update
            return evaluate(agent, env, episodes, EVALUATION_SEED).mean_return

    def close(self) -> None:
        if hasattr(self._batch, "close"):
            self._batch.close()
