"""Proximal policy optimization."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from torchnorm import options
from torchnorm._compat.torch_internals import flattened, uncompiled_key, views_like
from torchnorm.agents import PPOAgent
from torchnorm.agents.networks import call
from torchnorm.agents.policy import OPTIONS
from torchnorm.envs.source import Transition
from torchnorm.held import Held, cloned, mapped, tensors_in
from torchnorm.info.step_model import ROWS_PER_UPDATE
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.base import is_blank, learned_buffers
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.stats import overwrite_features
from torchnorm.training.algorithm import Algorithm
from torchnorm.training.config import Config, hyperparameter
from torchnorm.training.minibatches import Epoch, Minibatch, Samples, minibatch, split_epoch
from torchnorm.training.optim import LEAST_ROWS, LargeBatches
from torchnorm.training.ranks import Ranks
from torchnorm.training.storage import Rollout
from torchnorm.training.trainer import Trainer

ADAPTIVE_FACTOR, SLOWEST, FASTEST = 1.5, 1e-5, 1e-2
PIECE = 2048  # rows


@dataclasses.dataclass(frozen=True)
class PPOConfig(Config):
    hidden_sizes: tuple[int, ...] = hyperparameter((64, 64), OPTIONS["hidden_sizes"])
    """The widths of the hidden layers of the actor and the critic."""
    activation: str = hyperparameter("tanh", OPTIONS["activation"])
    """The hidden layers' activation, such as tanh, relu, elu or silu."""
    action_mapping: Literal["scale", "clip", "tanh"] | None = hyperparameter(
        None, OPTIONS["action_mapping"]
    )
    """How the actor's output becomes a Box action: scale (the default) maps -1..1 onto the bounds,
    tanh squashes it first, and clip only clips it.
    """
    init_std: float = hyperparameter(1.0, options.positive)
    """The standard deviation with which a new agent samples Box actions."""
    clip_actions: float | None = hyperparameter(None, options.positive)
    """A limit on Box actions, on both sides, which does not scale them."""
    anneal_lr: bool = True
    """Let the learning rate fall linearly to 0."""
    adaptive_kl: float | None = hyperparameter(None, options.positive)
    """In place of annealing, steer the learning rate towards this KL divergence, as in rsl_rl."""
    target_kl: float | None = hyperparameter(None, options.positive)
    """End an update early once the KL divergence passes 1.5 times this, as in SB3."""
    normalize_value: bool = False
    """Train the critic on normalized returns."""
    num_steps: int = hyperparameter(2048, options.count)
    """Steps per environment in a rollout, after which the agent is updated."""
    num_minibatches: int = hyperparameter(32, options.count)
    """Gradient steps per pass over a rollout."""
    update_epochs: int = hyperparameter(10, options.count)
    """Passes over each rollout."""
    gae_lambda: float = hyperparameter(0.95, options.fraction)
    """The lambda of generalized advantage estimation: 0 trusts the critic, 1 the rewards."""
    clip_coef: float = hyperparameter(0.2, options.positive)
    """The objective clips the ratio of new to old action probability to 1 ± this."""
    clip_vloss: bool = False
    """Also clip the value's change to clip_coef, as CleanRL does. It makes CartPole unreliable."""
    ent_coef: float = hyperparameter(0.0, options.at_least_zero)
    """The weight of the entropy bonus."""
    vf_coef: float = hyperparameter(0.5, options.at_least_zero)
    """The weight of the value loss, which is half the squared error."""
    max_grad_norm: float = hyperparameter(0.5, options.positive)
    """A gradient with a larger norm is scaled down to this one."""

    def check_sizes(self) -> None:
        if self.num_steps * self.num_envs < 2 * self.num_minibatches:
            raise ValueError(
                f"{self.num_steps * self.num_envs} steps per rollout leave fewer than 2 for each "
                f"of {self.num_minibatches} minibatches. Lower num_minibatches."
            )


class PPOAlgorithm(Algorithm[PPOAgent, PPOConfig]):
    NAME, CONFIG, AGENT = "ppo", PPOConfig, PPOAgent
    storage: Rollout
    _has_all_statistics = False  # remembered, since looking waits for a GPU

    def __init__(
        self, agent: PPOAgent, config: PPOConfig, ranks: Ranks, generator: torch.Generator
    ) -> None:
        super().__init__(agent, config, ranks, generator)
        head, envs = self.agent.actions, self.config.num_envs
        self.optimizer = self._adam(self.agent.parameters(), 1e-5, self.learning_rate)
        self._noise = self.optimizer.parameters[0].new_zeros(envs, head.size)
        with torch.no_grad():
            sample, _ = self._chosen.set((head.mode(self._noise), head(head.mode(self._noise))))
        self.storage = Rollout(self.agent._obs_spec, sample[0], envs, self.compiles_steps)
        if averages := (agent._inheritance or {}).get("adam"):
            names = enumerate(uncompiled_key(name) for name, _ in agent.named_parameters())
            self.optimizer.load_state({i: averages[name] for i, name in names if name in averages})
        self._samples: Held[Samples] = Held(config.compile)
        self._epoch: Held[Epoch] = Held(config.compile)
        self._turn = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._stopped = torch.zeros((), device=self.device)  # 1 once `target_kl` is passed
        self._keep_in_place(self._noise, self._turn, self._stopped)
        self._policy, self._split_epoch = (
            self._for_acting(self._explore),
            self._compiled(split_epoch),
        )
        self._next_gradient_step = self._compiled(self._gradient_step)

    def _explore(self, obs: Observation, noise: Tensor) -> None:
        head = self.agent.actions
        sample = head.sample(self.agent._quick_actor_output(obs), noise)
        self._chosen.set((sample, call(head, sample)))

    def act(self, obs: Observation) -> Tensor:
        self.storage.reserve(self.config.num_steps)
        noise = self.agent.actions.fill_noise(self._noise, self.generator)
        with self._acting():
            self._policy(obs, noise)
        return self._chosen.value[1]

    def record(self, step: Transition) -> None:
        self.storage.add(step, self._chosen.value[0], self.rewards.observe(step))

    def count(self, step: Transition) -> None:
        self.storage.advance()

    def is_due(self, steps: int) -> bool:
        return len(self.storage) >= self.config.num_steps

    def steps_before_learning(self) -> int:
        return self.config.num_steps * self.config.num_envs * self.ranks.size

    def unlearned_steps(self) -> int:
        return self.steps_before_learning()

    def anneals(self) -> bool:
        return super().anneals() and self.config.adaptive_kl is None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._has_all_statistics = False  # the user may have reset them
        with super().collecting():
            yield

    def update(self, progress: float) -> dict[str, Tensor]:
        agent, rollout = self.agent, self.storage.data()
        self.storage.clear()
        if self.config.adaptive_kl is None:
            self.learning_rate.fill_(self._rate_at(progress))
        raw_obs = self.storage.observations(rollout, "obs")
        learns_first = self._fill_blank_statistics(raw_obs, rollout["valid"])
        rows = len(rollout) // self.config.num_minibatches
        is_large = self.device.type == "cpu" and rows >= LEAST_ROWS
        with torch.no_grad(), LargeBatches() if is_large else nullcontext():
            metrics = self._prepare_samples(rollout, raw_obs)
        is_large = is_large and not self.config.compile
        with self._training_mode(), LargeBatches() if is_large else nullcontext():
            metrics |= self._optimize()
        if not learns_first:  # the policy must be the one that acted, so that the ratio starts at 1
            self._update_statistics(raw_obs, rollout["valid"])
        every = -(-len(rollout) // ROWS_PER_UPDATE) | 1  # odd, to reach all of 2**n environments
        some = {name: column[::every] for name, column in rollout.items()}
        self._feed_step_model_and_clipping(
            some, agent.actions(some["action"]), ~some["ended"], len(rollout)
        )
        self.ranks.share_buffers(agent)
        return {**metrics, "charts/learning_rate": self.learning_rate}

    def _update_statistics(self, raw_obs: Observation, valid: Tensor) -> None:
        if self.agent.obs_norm is not None:
            self.agent.obs_norm.update(self.agent._clipped(raw_obs), valid)
        self.ranks.sync(self.agent)

    def _fill_blank_statistics(self, raw_obs: Observation, valid: Tensor) -> bool:
        """Those only clip, which can leave nothing to learn from. True if all were blank."""
        if (norm := self.agent.obs_norm) is None or self._has_all_statistics:
            return False
        if is_blank(norm):
            self._update_statistics(raw_obs, valid)
            return True
        leaves = [leaf for _, leaf in norm._leaves()]
        counts = (leaf.running_count for leaf in leaves)
        self._has_all_statistics = all(not is_readable(count) or count.all() for count in counts)
        if not self._has_all_statistics:
            # Features from `remap` have weights of 0, so the policy stays the one that acted.
            before = [cloned(learned_buffers(leaf)) for leaf in leaves]
            norm.update(self.agent._clipped(raw_obs), valid)
            self.ranks.sync(norm)
            for leaf, old in zip(leaves, before, strict=True):
                overwrite_features(leaf, old["running_count"] > 0, old)
        return False

    def _prepare_samples(self, rollout: TensorDict, raw_obs: Observation) -> dict[str, Tensor]:
        """Adds values, advantages and log-probabilities, by the same weights that acted."""
        agent, config, valid = self.agent, self.config, rollout["valid"]
        actor_input, critic_input = agent._network_inputs(raw_obs)
        output = self._output("actor", raw_obs, actor_input)
        own_value = self._output("critic", raw_obs, critic_input)[:, 0]
        value = self._in_reward_units(own_value)
        next_obs = self.storage.observations(rollout, "next")
        if (next_output := agent._output_by_kernel("critic", next_obs)) is None:
            next_value = self._in_pieces(agent.value, next_obs)
        else:
            next_value = self._in_reward_units(next_output[:, 0])
        if config.bootstrap_terminated:
            rollout["terminated"].zero_()
        advantage = advantages(
            rollout, value, next_value, config.num_steps, config.gamma, config.gae_lambda
        )
        target = advantage + value
        metrics = {
            "losses/entropy": _mean(agent.actions.entropy(output), valid),
            "losses/explained_variance": 1 - _var(advantage, valid) / _var(target, valid),
        }
        if agent.value_norm is not None:
            agent.value_norm.update(target, valid)
            self.ranks.sync(agent.value_norm)
            target = agent.value_norm(target)
        inputs = actor_input, None if critic_input is actor_input else critic_input
        taken = rollout["action"], agent.actions.log_prob(output, rollout["action"])
        self._samples.set(Samples(*inputs, *taken, own_value, target, advantage, valid))
        return metrics

    def _output(self, role: str, raw_obs: Observation, normalized: object) -> Tensor:
        output = self.agent._output_by_kernel(role, raw_obs)
        return self._in_pieces(getattr(self.agent, role), normalized) if output is None else output

    def _in_reward_units(self, value: Tensor) -> Tensor:
        return value if self.agent.value_norm is None else self.agent.value_norm.inverse(value)

    def _in_pieces(self, network: Callable[[Any], Tensor], inputs: object) -> Tensor:
        """On a CPU, the layers' outputs for a whole rollout would fit in no cache."""
        if self.device.type != "cpu":
            return network(inputs)
        starts = range(0, len(tensors_in(inputs)[0]), PIECE)
        pieces = (mapped(itemgetter(slice(start, start + PIECE)), inputs) for start in starts)
        return torch.cat([network(piece) for piece in pieces])

    def _compute_gradient(self, batch: Minibatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The flat gradient, the policy and value losses, and the log probability ratios."""
        agent, config, weight = self.agent, self.config, batch.weight
        output = call(agent.actor, batch.actor_input)
        log_ratio = agent.actions.log_prob(output, batch.action) - batch.old_log_prob
        ratio, advantage = log_ratio.exp(), batch.advantage * weight
        clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()

        value = call(agent.critic, batch.critic_input).squeeze(-1)
        errors = (value - batch.target).square()
        if config.clip_vloss:
            old = batch.old_value
            held = value.clamp(old - config.clip_coef, old + config.clip_coef)
            errors = torch.maximum(errors, (held - batch.target).square())
        value_loss = 0.5 * (errors * weight).mean()
        loss = policy_loss.add(value_loss, alpha=config.vf_coef)
        if config.ent_coef:
            loss = loss - config.ent_coef * (agent.actions.entropy(output) * weight).mean()
        gradient = flattened(self.optimizer.gradients(loss))
        return gradient, policy_loss.detach(), value_loss.detach(), log_ratio.detach()

    def _gradient_step(self, turn: int | Tensor) -> tuple[Tensor, ...]:
        """Gives the two losses and the log ratios. A graph joins them, so that one copy does."""
        batch = minibatch(self._samples.value, self._epoch.value, turn)
        gradient, policy_loss, value_loss, log_ratio = self._compute_gradient(batch)
        if self.config.target_kl or self.config.adaptive_kl:
            self._react_to_kl(_approximate_kl(log_ratio, batch.weight))
        self.ranks.average(gradient)
        norm = torch.linalg.vector_norm(gradient)
        gradient = gradient * (self.config.max_grad_norm / (norm + 1e-6)).clamp_(max=1)
        stopped = None if self.config.target_kl is None else self._stopped
        self.optimizer.step(views_like(gradient, self.optimizer.learning), skip=stopped)
        if isinstance(turn, int):
            return policy_loss, value_loss, log_ratio
        turn.copy_((turn + 1) % self.config.num_minibatches)
        return (torch.cat([policy_loss[None], value_loss[None], log_ratio]),)

    def _pass(self) -> list[tuple[Tensor, ...]]:
        """Once over the rollout, in a new order."""
        samples, count = self._samples.value, self.config.num_minibatches
        order = torch.randperm(len(samples.valid), generator=self.generator, device=self.device)
        self._epoch.set(self._split_epoch(samples, order, count))
        if not self.config.compile:
            return [self._gradient_step(turn) for turn in range(count)]
        rows = [self._next_gradient_step(self._turn)[0].clone() for _ in range(count)]
        return [(row[0], row[1], row[2:]) for row in rows]

    def _optimize(self) -> dict[str, Tensor]:
        """The metrics are of the last pass over the rollout."""
        config, stopped = self.config, self._stopped
        self.optimizer.find_learning()
        self._turn.zero_()
        stopped.zero_()
        for _ in range(config.update_epochs):
            history = self._pass()
            if stopped.is_cpu and stopped:  # a GPU idles through the rest
                break
        policy_loss, value_loss, log_ratio = map(torch.stack, zip(*history, strict=True))
        weight = self._epoch.value.weight
        is_clipped = (log_ratio.exp() - 1).abs() > config.clip_coef
        return {
            "losses/policy_loss": policy_loss.mean(),
            "losses/value_loss": value_loss.mean(),
            "losses/approx_kl": _approximate_kl(log_ratio, weight),
            "losses/clip_fraction": (is_clipped * weight).mean(),
        }

    def _react_to_kl(self, kl: Tensor) -> None:
        stopped = self._stopped
        self.ranks.average(kl)
        if (wanted := self.config.adaptive_kl) is not None:
            rate = self.learning_rate
            slower = (rate / ADAPTIVE_FACTOR).clamp(min=SLOWEST)
            faster = (rate * ADAPTIVE_FACTOR).clamp(max=FASTEST)
            adapted = slower.where(kl > 2 * wanted, faster.where(kl < wanted / 2, rate))
            rate.copy_(rate.where(stopped > 0, adapted))
        if self.config.target_kl is not None:
            stopped.masked_fill_(kl > 1.5 * self.config.target_kl, 1)

    def end_episodes(self, envs: list[int]) -> None:
        super().end_episodes(envs)
        self.storage.end_episodes(envs)

    def state_dict(self) -> dict[str, object]:
        return {"optimizer": self.optimizer.state, "learning_rate": float(self.learning_rate)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.learning_rate.fill_(state["learning_rate"])


class PPO(Trainer[PPOAgent, PPOConfig]):
    """Trains a `PPOAgent` by PPO. The defaults are CleanRL's, except that `clip_vloss` is off."""

    ALGORITHM = PPOAlgorithm


def _approximate_kl(log_ratio: Tensor, weight: Tensor) -> Tensor:
    return ((log_ratio.expm1() - log_ratio) * weight).mean()


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum() / valid.sum()


def _var(values: Tensor, valid: Tensor) -> Tensor:
    return _mean((values - _mean(values, valid)).square(), valid)


def advantages(
    rollout: TensorDict, value: Tensor, next_value: Tensor, steps: int, gamma: float, decay: float
) -> Tensor:
    """GAE. Only a truncated episode bootstraps from its last observation."""
    future = gamma * next_value * ~rollout["terminated"]
    advantage = ((rollout["reward"] + future - value) * rollout["valid"]).view(steps, -1)
    carry = (gamma * decay * ~rollout["ended"]).view_as(advantage)
    # A[t] += carry[t] * A[t + 1], in log(T) passes that each double the horizon covered.
    reach = 1
    while reach < steps:
        advantage[:-reach] += carry[:-reach] * advantage[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return advantage.flatten()
