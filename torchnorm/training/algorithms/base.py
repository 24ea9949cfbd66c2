"""What the loop asks of an algorithm."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchnorm.agents._networks import in_eval_mode
from torchnorm.distributed.ranks import Ranks
from torchnorm.envs.source import Transition
from torchnorm.training._adam import Adam, learning_rate_on
from torchnorm.training._compiling import compiled, tracing_gradients
from torchnorm.training._hyperparameters import Config
from torchnorm.training._rewards import RewardScaler
from torchnorm.training._storage import Storage

LEAST_ENVS_TO_COMPILE = 256  # on a CPU; with fewer, entering compiled code costs more than acting


class Algorithm(abc.ABC):
    """Acts, stores steps and learns. It knows no environment, file, signal or progress bar."""

    NAME: ClassVar[str]
    CONFIG: ClassVar[type[Config]]
    AGENT: ClassVar[type]
    NEEDS_FINAL_OBS: ClassVar[bool] = False

    storage: Storage

    def __init__(self, agent: Any, config: Any, ranks: Ranks, generator: torch.Generator) -> None:
        self.agent, self.config, self.ranks, self.generator = agent, config, ranks, generator
        self.device = next(agent.parameters()).device
        self.rewards = RewardScaler(agent.reward_norm, config.num_envs, self.device)
        self.learning_rate = learning_rate_on(self.device, config.learning_rate)
        self._has_modes = False
        is_small = self.device.type == "cpu" and config.num_envs < LEAST_ENVS_TO_COMPILE
        self._compiles_acting = config.compile and not is_small

    @abc.abstractmethod
    def act(self, obs: Any) -> Tensor:
        """Exploring actions, as the environments take them."""

    @abc.abstractmethod
    def record(self, step: Transition) -> None:
        """The outcome of the last `act`."""

    @abc.abstractmethod
    def is_due(self, steps: int) -> bool: ...

    @abc.abstractmethod
    def update(self, progress: float) -> dict[str, Tensor]:
        """`progress` runs from 0 to 1. If it returns any metrics, the loop reports them."""

    @abc.abstractmethod
    def steps_before_learning(self) -> int: ...

    @abc.abstractmethod
    def unlearned_steps(self) -> int:
        """The steps of all ranks since the last update."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What all ranks share. `storage` and `rewards` are each rank's own."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def end_episodes(self, envs: list[int]) -> None:
        """These environments start anew, although their last step did not say so."""
        self.rewards.end_episodes(envs)

    def anneals(self) -> bool:
        return bool(self.config.anneal_lr)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Eval mode, except in updates. Built-in layers have no modes, so they skip the switch."""
        self._has_modes = not self.agent.is_stock()
        with contextlib.ExitStack() as stack:
            if self._has_modes:
                stack.enter_context(in_eval_mode(self.agent))
            if self.config.compile:
                stack.enter_context(tracing_gradients())
            yield

    @contextlib.contextmanager
    def _training_mode(self) -> Iterator[None]:
        if self._has_modes:
            self.agent.train()
        yield
        if self._has_modes:
            self.agent.eval()

    def _adam(self, parameters: Iterable[Tensor], eps: float) -> Adam:
        uses_backward = not (self.config.compile or self.agent.is_stock())
        return Adam(parameters, self.learning_rate, eps, uses_backward)

    def _schedule(self, progress: float) -> None:
        share = max(1 - progress, 0.0) if self.anneals() else 1.0
        self.learning_rate.fill_(self.config.learning_rate * share)

    def _acting(self) -> contextlib.AbstractContextManager[Any]:
        # Inference mode is faster, but CUDA graphs cannot share its tensors with training's.
        return torch.no_grad() if self._compiles_acting else torch.inference_mode()

    def _for_acting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, self.device) if self._compiles_acting else function

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, self.device) if self.config.compile else function

    def _kept(self, result: Tensor) -> Tensor:
        """Copies a compiled function's result if its next call, as a CUDA graph, would overwrite
        it.
        """
        return result.clone() if self.config.compile and result.is_cuda else result
