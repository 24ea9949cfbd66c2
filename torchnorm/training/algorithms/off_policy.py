"""What SAC, TQC and TD3 share: a replay buffer, target networks, and when to learn."""

import abc
import dataclasses
import math
import warnings
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm._compat.torch_internals import lerp_each
from torchnorm.agents.off_policy import OffPolicyAgent
from torchnorm.agents.policy import OPTIONS
from torchnorm.envs.source import Transition
from torchnorm.info.step_model import ROWS_PER_UPDATE
from torchnorm.normalizers.base import is_blank, normalizers_in
from torchnorm.normalizers.inputs import Observation
from torchnorm.training.algorithm import Algorithm
from torchnorm.training.config import Config, hyperparameter
from torchnorm.training.ranks import Ranks
from torchnorm.training.storage import Columns, Replay
from torchnorm.tuning.keeping import copy_that_follows

UPDATES_PER_CYCLE = 100
MANY_ENVS = 32
WARM_UPS_PER_HANDOVER = 5  # how long the guide keeps a say, in warm-ups
VALUE_PER_DISTANCE = 2.5  # TD3+BC's alpha
WARM_UPS_PER_RUN = 8  # at least, so that a short run has time left to learn


@dataclasses.dataclass(frozen=True)
class OffPolicyConfig(Config):
    hidden_sizes: tuple[int, ...] = hyperparameter((256, 256), OPTIONS["hidden_sizes"])
    """The widths of the hidden layers of the actor and each critic."""
    activation: str = hyperparameter("relu", OPTIONS["activation"])
    """The activation after each hidden layer, such as tanh, relu, elu or silu."""
    action_bounds: tuple[float, float] | None = hyperparameter(None, OPTIONS["action_bounds"])
    """The lowest and highest action, for a space without bounds or to narrow its own."""
    buffer_size: int = hyperparameter(1_000_000, options.count)
    """How many transitions the replay buffer holds."""
    learning_starts: int = hyperparameter(100, options.count_or_zero)
    """How many steps are played with random actions before the first gradient step."""
    refill_steps: int = hyperparameter(10_000, options.count_or_zero)
    """Steps that a trained agent, or a run without its buffer, plays before it learns again."""
    gentle_start: bool | None = hyperparameter(None, options.flag)
    """Start with the agent's own actions and refill_steps, and then ease into learning. By default
    an agent does so if it was trained, cloned or imported.
    """
    batch_size: int = hyperparameter(256, options.count)
    """Transitions per gradient step."""
    tau: float = hyperparameter(0.005, options.fraction)
    """How far the target networks move towards the trained ones at each of their updates."""
    train_every: int | Literal["episode"] = hyperparameter(
        1, options.or_word("episode", options.count)
    )
    """Train after this many steps of every environment, or after each episode."""
    gradient_steps: int | None = hyperparameter(None, options.count)
    """How many gradient steps it takes each time that it trains. None is one per new transition."""
    save_replay: bool = True
    """Keep the replay buffer in the file. Without it a resumed run is not exact."""

    def check_sizes(self) -> None:
        if self.buffer_size < self.num_envs:
            raise ValueError(f"buffer_size must be at least num_envs, got {self.buffer_size}")


AgentT = TypeVar("AgentT", bound=OffPolicyAgent)
ConfigT = TypeVar("ConfigT", bound=OffPolicyConfig)


class Inputs(NamedTuple):
    """A normalized observation, as each network takes it."""

    actor: Any
    critic: Any


class Batch(NamedTuple):
    obs: Inputs
    action: Tensor
    reward: Tensor
    next_obs: Inputs
    discount: Tensor  # 0 where the episode terminated


def _is_trained(agent: OffPolicyAgent) -> bool:
    """Other first weights alone do not count, since they may be another initialization."""
    has_data = agent.obs_norm is None or not is_blank(agent.obs_norm)
    return agent._inheritance is not None or (has_data and agent._has_learned("actor"))


class OffPolicy(Algorithm[AgentT, ConfigT]):
    """Actions lie between -1 and 1 here. Replay holds raw values, normalized when sampled."""

    HAS_REPLAY = NEEDS_FINAL_OBS = True
    TARGETS: ClassVar[tuple[str, ...]] = ("critic",)
    NOISES: ClassVar[int]
    _COUNTERS = (
        "random_steps",
        "waiting_steps",
        "unlearned_steps",
        "updates",
        "warm_up",
        "actor_waits",
        "holds_statistics",
    )
    storage: Replay

    def __init__(
        self, agent: AgentT, config: ConfigT, ranks: Ranks, generator: torch.Generator
    ) -> None:
        super().__init__(agent, config, ranks, generator)
        if self.ranks.size > 1:
            raise ValueError(f"{self.NAME.upper()} trains in one process. PPO can use several.")
        if config.gradient_steps is None and config.num_envs >= MANY_ENVS:
            warnings.warn(
                f"{self.NAME.upper()} takes one gradient step for each new transition, which is "
                f"{config.num_envs} for each step of these environments. Set gradient_steps=; "
                "SB3's default is 1.",
                stacklevel=3,
            )
        self.storage = Replay(agent._obs_spec, self._empty_actions(1)[0], config.buffer_size)
        self.targets = nn.ModuleDict(
            {n: copy_that_follows(getattr(agent, n), agent.obs_norm) for n in self.TARGETS}
        )
        self.targets.requires_grad_(False).eval()
        trained = [getattr(agent, name) for name in self.TARGETS]
        self._target_weights: list[Tensor] = list(self.targets.parameters())
        self._trained_weights = [weight for network in trained for weight in network.parameters()]
        trained_buffers = [buffer for network in trained for buffer in network.buffers()]
        self._buffer_pairs = list(zip(self.targets.buffers(), trained_buffers, strict=True))
        self._actor_rate = self.learning_rate.clone()
        self._rates: tuple[float, float] | None = None  # the critic's and the actor's, as last set
        self.optimizers = {
            "policy": self._adam(self._policy_parameters(), 1e-8, self._actor_rate),
            "critic": self._adam(agent.critic.parameters(), 1e-8, self.learning_rate),
        }
        self.counts = dict.fromkeys(self._COUNTERS, 0)
        self.counts["random_steps"] = config.learning_starts
        self.counts["waiting_steps"] = config.learning_starts
        self._policy = self._for_acting(self._act_by_policy)
        self._next_gradient_step = self._compiled(self._gradient_step)
        self._guide: nn.Module | None = None
        self._guides_share = torch.zeros((), device=self.device)
        self._acting_noise = self._empty_actions(config.num_envs).zero_()
        self._choose(self._acting_noise)
        self._draws = torch.empty(0), torch.empty(0)
        self._keep_in_place(self.storage.tensors(), self._guides_share, self._acting_noise)
        if _is_trained(agent) if config.gentle_start is None else config.gentle_start:
            self._start_gently(agent._inheritance or {})

    @abc.abstractmethod
    def _explore(self, obs: Observation, noise: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _critic_loss(self, batch: Batch, noise: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _actor_loss(self, obs: Inputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The loss to descend, and the one to report."""

    @abc.abstractmethod
    def _value_for_actor(self, values: Tensor) -> Tensor:
        """What the actor tries to raise: one number for each row of a critic's output."""

    @abc.abstractmethod
    def learn_from(self, batch: Batch, noise: Tensor, moves_actor: bool) -> dict[str, Tensor]:
        """One gradient step. `noise` has `NOISES` tables, each in the shape of the actions."""

    def _moves_actor(self) -> bool:
        """Whether the gradient step that `counts` has reached trains the actor too."""
        return True

    def _policy_parameters(self) -> list[Tensor]:
        return list(self.agent.actor.parameters())

    def _start_gently(self, found: dict[str, Any]) -> None:
        if "targets" in found:
            self.targets.load_state_dict(found["targets"])
        self.counts["random_steps"] = 0
        # Adam starts without its averages, and on few transitions, where full steps undo a policy.
        steps, longest = self.config.refill_steps, self.config.total_timesteps // WARM_UPS_PER_RUN
        is_imported = self.agent._inheritance is not None
        self.counts["warm_up"] = self._refill(steps if is_imported else min(steps, longest))
        if not (is_imported or self.agent._has_learned("critic")):  # it could only mislead a clone
            self.counts["actor_waits"] = self.counts["warm_up"]
            # Statistics that move would change the clone. New features cannot wait for theirs.
            norms = [] if self.agent.obs_norm is None else normalizers_in(self.agent.obs_norm)
            self.counts["holds_statistics"] = int(all(n.running_count.all() for n in norms))
        self._guide = self._new_guide()

    def _new_guide(self) -> nn.Module:
        """A fixed copy of the critic that the agent came with, or else of its actor."""
        network = self.agent.actor if self.counts["actor_waits"] else self.agent.critic
        return copy_that_follows(network, self.agent.obs_norm).requires_grad_(False).eval()

    def _action_value(self, obs: Inputs, action: Tensor) -> Tensor:
        """What the actor tries to raise, by the critic and, for a while, by the guide.

        A good policy's transitions hold few failures. A critic that learns from them alone does
        not know which actions fail, and leads the actor there.
        """
        value = self._value_for_actor(self.agent.critic(obs.critic, action))
        if self._guide is None:
            return value
        if self.counts["actor_waits"]:  # as in TD3+BC
            cloned = self._guide(obs.actor)[:, : self.agent.actions.size].tanh()
            weight = self._guides_share * value.detach().abs().mean() / VALUE_PER_DISTANCE
            return value - weight * (action - cloned).square().mean(-1)
        by_guide = self._value_for_actor(self._guide(obs.critic, action))
        return value + self._guides_share * (by_guide - value)

    def _advance_schedules(self, progress: float) -> None:
        """Sets the learning rates. In a gentle start, it fades the guide out, and then drops it."""
        updates, warm_up = self.counts["updates"], self.counts["warm_up"]
        waits, steps = self.counts["actor_waits"], max(warm_up, 1)
        critic_share = 1.0 if waits else min((updates + 1) / steps, 1.0)
        actor_share = min(max(updates + 1 - waits, 0) / steps, 1.0)
        rate = self._rate_at(progress)
        if (rates := (rate * critic_share, rate * actor_share)) != self._rates:
            self.learning_rate.fill_(rates[0])
            self._actor_rate.fill_(rates[1])
            self._rates = rates
        if updates < (handover := WARM_UPS_PER_HANDOVER * warm_up):
            self._guides_share.fill_(1 - updates / handover)
        else:
            self._guide, self.counts["holds_statistics"] = None, 0

    def _refill(self, steps: int) -> int:
        """A trained agent would lose much by learning from few transitions, or random ones."""
        steps = min(steps, self.config.buffer_size)
        steps = max(steps, self.config.learning_starts, self.counts["waiting_steps"])
        self.counts |= {"waiting_steps": steps, "unlearned_steps": 0}
        return steps

    def _empty_actions(self, rows: int) -> Tensor:
        return torch.empty(rows, self.agent.actions.size, device=self.device)

    def _choose(self, unit: Tensor) -> None:
        self._chosen.set((unit, self.agent.actions.to_bounds(unit)))

    def _act_by_policy(self, obs: Observation, noise: Tensor) -> None:
        self._choose(self._explore(obs, noise))

    def act(self, obs: Observation) -> Tensor:
        if self.counts["random_steps"] > 0:
            self._choose(self._acting_noise.uniform_(-1, 1, generator=self.generator))
        else:
            noise = self._acting_noise.normal_(generator=self.generator)
            with self._acting():
                self._policy(obs, noise)
        return self._chosen.value[1]

    def record(self, step: Transition) -> None:
        if self.agent.obs_norm is not None and not self.counts["holds_statistics"]:
            self.agent.obs_norm.update(step.obs, step.valid)
        self.rewards.observe(step)
        self.storage.add(step, self._chosen.value[0], step.reward)

    def count(self, step: Transition) -> None:
        self._ended, counts, envs = step.ended, self.counts, self.config.num_envs
        for name in ("random_steps", "waiting_steps"):
            counts[name] = max(counts[name] - envs, 0)
        if not counts["waiting_steps"]:
            counts["unlearned_steps"] += envs

    def is_due(self, steps: int) -> bool:
        unlearned, every = self.unlearned_steps(), self.config.train_every
        if every == "episode":  # the one choice that makes a GPU wait at every step
            return unlearned > 0 and bool(self._ended.any())
        return unlearned >= every * self.config.num_envs

    def steps_before_learning(self) -> int:
        every, envs = self.config.train_every, self.config.num_envs
        if self.counts["updates"] or every == "episode":
            return self.counts["waiting_steps"]
        return max(self.counts["waiting_steps"] - envs, 0) + every * envs

    def why_nothing_was_learned(self) -> str | None:
        if self.counts["updates"] or self.config.train_every != "episode":
            return None
        return 'It has train_every="episode", and no episode ended after learning_starts.'

    def unlearned_steps(self) -> int:
        return self.counts["unlearned_steps"]

    def update(self, progress: float) -> dict[str, Tensor]:
        self._advance_schedules(progress)
        updates = self.config.gradient_steps or self.unlearned_steps()
        metrics: dict[str, Tensor] = {}
        for optimizer in self.optimizers.values():
            optimizer.find_learning()
        with self._training_mode():
            for _ in range(updates):
                self.counts["updates"] += 1
                metrics = self._next_gradient_step(*self._draw_anew(), self._moves_actor())
        steps_per_update, self.counts["unlearned_steps"] = self.unlearned_steps() / updates, 0
        ends_cycle = self.counts["updates"] % UPDATES_PER_CYCLE < updates
        if not ends_cycle:
            return {}
        played = math.ceil(max(UPDATES_PER_CYCLE, updates) * steps_per_update)
        rows, exists = self.storage.newest(min(played, ROWS_PER_UPDATE))
        action = self.agent.actions.to_bounds(rows["action"])
        self._feed_step_model_and_clipping(rows, action, exists & ~rows["terminated"], played)
        return {**metrics, "charts/learning_rate": self.learning_rate}

    def _draw_anew(self) -> tuple[Tensor, Tensor]:
        """What is random in a gradient step. A graph would not follow our generator."""
        shape = self.NOISES, self.config.batch_size, self.agent.actions.size
        if self._draws[1].shape != shape:
            noise = torch.empty(shape, device=self.device)
            self._draws = noise.new_empty(shape[1], dtype=torch.int64), noise
            self._keep_in_place(self._draws)
        rows, noise = self._draws
        rows.random_(1 << 62, generator=self.generator)
        # A CPU draws in blocks of 16. Saved runs go on with the numbers that each table alone gets.
        for part in noise if noise.is_cpu and noise[0].numel() % 16 else [noise]:
            part.normal_(generator=self.generator)
        return rows, noise

    def _gradient_step(self, draws: Tensor, noise: Tensor, moves_actor: bool) -> dict[str, Tensor]:
        return self.learn_from(self._sample(draws), noise, moves_actor)

    def _sample(self, draws: Tensor) -> Batch:
        agent, rows = self.agent, self.storage.sample(draws)
        obs = Inputs(*agent._network_inputs(self.storage.observations(rows, "obs")))
        next_obs = Inputs(*agent._network_inputs(self.storage.observations(rows, "next")))
        reward = rows["reward"] if agent.reward_norm is None else agent.reward_norm(rows["reward"])
        goes_on = ~rows["terminated"]
        goes_on = torch.ones_like(goes_on) if self.config.bootstrap_terminated else goes_on
        return Batch(obs, rows["action"], reward, next_obs, self.config.gamma * goes_on)

    def _train_critic(self, batch: Batch, noise: Tensor) -> Tensor:
        """One step. Like `_train_policy`, it returns the loss to report."""
        loss, optimizer = self._critic_loss(batch, noise), self.optimizers["critic"]
        optimizer.step(optimizer.gradients(loss))
        return loss.detach()

    def _train_policy(self, obs: Inputs, noise: Tensor | None = None) -> Tensor:
        (loss, reported), optimizer = self._actor_loss(obs, noise), self.optimizers["policy"]
        optimizer.step(optimizer.gradients(loss))
        return reported.detach()

    @torch.no_grad()
    def _move_targets(self) -> None:
        lerp_each(self._target_weights, self._trained_weights, self.config.tau)
        for target, trained in self._buffer_pairs:
            target.copy_(trained)  # such as BatchNorm's, which are running averages already

    def saved_transitions(self) -> tuple[Columns, int | None]:
        return super().saved_transitions() if self.config.save_replay else ({}, None)

    def replace_lost_transitions(self, steps: int) -> int:
        return self._refill(min(steps, self.config.refill_steps))

    def state_dict(self) -> dict[str, object]:
        guide = self._guide
        return {
            **self.counts,
            "optimizers": {name: optimizer.state for name, optimizer in self.optimizers.items()},
            "targets": dict(self.targets.state_dict()),
            "imported_critic": None if guide is None else dict(guide.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = {name: max(state.get(name, 0), 0) for name in self._COUNTERS}
        for name, optimizer in self.optimizers.items():
            optimizer.load_state(state["optimizers"][name])
        self.targets.load_state_dict(state["targets"])
        self._guide = None
        if (guide := state.get("imported_critic")) is not None:
            self._guide = self._new_guide()
            self._guide.load_state_dict(guide)
