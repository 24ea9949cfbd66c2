"""What the loop asks of an algorithm."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchnorm._compat.torch_internals import (
    allowing_more_graphs,
    mark_static,
    restoring_step_marker,
    tracing_gradients,
)
from torchnorm.agents.base import Agent
from torchnorm.envs.source import Transition
from torchnorm.held import Held, tensors_in
from torchnorm.info.step_model import add_steps, new_step_model
from torchnorm.normalizers.base import in_eval_mode, learned_buffers
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.returns import Returns
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.training.clipping import ClippingWatch
from torchnorm.training.config import Config
from torchnorm.training.optim import Adam, allowing_tf32, compiled, learning_rate_on
from torchnorm.training.ranks import Ranks
from torchnorm.training.storage import Columns, Storage

AgentT = TypeVar("AgentT", bound=Agent)
ConfigT = TypeVar("ConfigT", bound=Config)
P = ParamSpec("P")
T = TypeVar("T")
LEAST_ENVS_TO_COMPILE = 256  # on a CPU; with fewer, entering compiled code costs more than acting


class RewardScaler:
    """Feeds a run's rewards to the agent's normalizer."""

    def __init__(self, norm: RewardNorm | None, num_envs: int, device: torch.device) -> None:
        self._norm, self._carries_returns = norm, norm is not None and norm.clear == "before"
        self.returns = Returns(torch.zeros(num_envs, dtype=torch.float64, device=device))

    def observe(self, step: Transition) -> Tensor:
        """Learn from one step's rewards, and return them scaled."""
        if self._norm is None:
            return step.reward
        flags = step.terminated, step.ended, step.valid
        scaled: Tensor = self._norm._advance(self.returns, step.reward, *flags)
        if not self._carries_returns:  # into the next episode, past the row of a reset
            self.returns.values.mul_(step.valid)  # a bad row ends its episode too
        return scaled

    def end_episodes(self, envs: list[int]) -> None:
        self.returns.values[envs] = 0

    def state_dict(self) -> dict[str, object]:
        """With the statistics, since each rank's differ between two syncs."""
        norm = self._norm
        return {
            "returns": self.returns.values.cpu(),
            "statistics": norm and {name: b.cpu() for name, b in learned_buffers(norm).items()},
            "history": norm and norm._sync_history.statistics(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns.assign(state["returns"])
        if self._norm is not None:
            self._norm._overwrite_learned(state["statistics"])
            self._norm._sync_history.restore(state["history"])


class Algorithm(abc.ABC, Generic[AgentT, ConfigT]):
    """Acts, stores steps and learns. It knows no environment, file, signal or progress bar."""

    NAME: ClassVar[str]
    CONFIG: type[ConfigT]
    AGENT: type[AgentT]
    HAS_REPLAY: ClassVar[bool] = False  # whether it learns from transitions of earlier policies
    NEEDS_FINAL_OBS: ClassVar[bool] = False

    storage: Storage

    def __init__(
        self, agent: AgentT, config: ConfigT, ranks: Ranks, generator: torch.Generator
    ) -> None:
        self.agent, self.config, self.ranks, self.generator = agent, config, ranks, generator
        self.device = next(agent.parameters()).device
        self.rewards = RewardScaler(agent.reward_norm, config.num_envs, self.device)
        self.learning_rate = learning_rate_on(self.device, config.learning_rate)
        step_model = agent.step_model or new_step_model(agent._actor_spec, agent._action_spec)
        agent._set_step_model(step_model and step_model.to(self.device))
        self.clipping = ClippingWatch(agent, self.device)
        self._has_modes = False
        is_small = self.device.type == "cpu" and config.num_envs < LEAST_ENVS_TO_COMPILE
        self.compiles_steps = config.compile and not is_small
        # The policy's own form of the last action, and the environment's.
        self._chosen: Held[tuple[Tensor, Tensor]] = Held(self.compiles_steps)
        self._keep_in_place(self.rewards.returns.values)

    @abc.abstractmethod
    def act(self, obs: Observation) -> Tensor:
        """Exploring actions, as the environments take them."""

    @abc.abstractmethod
    def record(self, step: Transition) -> None:
        """The outcome of the last `act`. It changes only tensors, so it can be in a graph."""

    @abc.abstractmethod
    def count(self, step: Transition) -> None:
        """What `record` leaves to the host."""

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
    def state_dict(self) -> dict[str, object]:
        """What all ranks share. `storage` and `rewards` are each rank's own."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, object]) -> None: ...

    def end_episodes(self, envs: list[int]) -> None:
        """These environments start anew, although their last step did not say so."""
        self.rewards.end_episodes(envs)

    def saved_transitions(self) -> tuple[Columns, int | None]:
        """What a file keeps of `storage`, and the position of its next row."""
        return self.storage.saved()

    def replace_lost_transitions(self, steps: int) -> int:
        """The file of a run of `steps` had none. Returns how many new ones learning waits for."""
        return 0

    def why_nothing_was_learned(self) -> str | None:
        """At the end of a run: a reason that `steps_before_learning` could not foresee."""
        return None

    def anneals(self) -> bool:
        return self.config.anneal_lr

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Eval mode, except in updates. Built-in layers have no modes, so they skip the switch."""
        self._has_modes = not self.agent._is_stock()
        with contextlib.ExitStack() as stack:
            if self._has_modes:
                stack.enter_context(in_eval_mode(self.agent))
            if self.config.compile:
                stack.enter_context(tracing_gradients())
                stack.enter_context(allowing_more_graphs())
                stack.enter_context(restoring_step_marker())
            if self.config.tf32:
                stack.enter_context(allowing_tf32())
            yield

    @contextlib.contextmanager
    def _training_mode(self) -> Iterator[None]:
        if self._has_modes:
            self.agent.train()
        yield
        if self._has_modes:
            self.agent.eval()

    def _feed_step_model_and_clipping(
        self, rows: Columns, action: Tensor, is_whole: Tensor, played: int
    ) -> None:
        """Takes some of a cycle's `played` steps, with actions as the environments took them."""
        obs, next_obs = (self.storage.observations(rows, which) for which in ("obs", "next"))
        self.clipping.look(obs, played)
        if (model := self.agent.step_model) is not None and self.ranks.rank == 0:
            add_steps(model, self.agent._actor_spec, obs, action, next_obs, is_whole)

    def _adam(self, parameters: Iterable[Tensor], eps: float, rate: Tensor) -> Adam:
        uses_backward = not (self.config.compile or self.agent._is_stock())
        optimizer = Adam(parameters, rate, eps, uses_backward)
        self._keep_in_place(optimizer.state, rate)
        return optimizer

    def _keep_in_place(self, *trees: object) -> None:
        """For tensors outside modules that graphs use."""
        if self.config.compile:
            mark_static(tensors_in(trees))

    def _rate_at(self, progress: float) -> float:
        return self.config.learning_rate * (max(1 - progress, 0.0) if self.anneals() else 1.0)

    def _acting(self) -> contextlib.AbstractContextManager[object]:
        # Inference mode is faster, but CUDA graphs cannot share its tensors with training's.
        return torch.no_grad() if self.compiles_steps else torch.inference_mode()

    def for_steps(self, function: Callable[P, T]) -> Callable[P, T]:
        return compiled(function, self.device) if self.compiles_steps else function

    def _for_acting(self, function: Callable[P, T]) -> Callable[P, T]:
        """The CPU's kernel for a whole actor is faster than its compiled layers."""
        return function if self.agent._acts_by_kernel() else self.for_steps(function)

    def _compiled(self, function: Callable[P, T]) -> Callable[P, T]:
        return compiled(function, self.device) if self.config.compile else function
