"""Proximal policy optimization."""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchnorm.agents import PPOAgent
from torchnorm.agents._mlp import call
from torchnorm.envs.source import Transition
from torchnorm.training._large_batches import LEAST_ROWS, LargeBatches
from torchnorm.training._storage import Rollout
from torchnorm.training.algorithms.base import Algorithm
from torchnorm.training.algorithms.ppo_batches import Minibatch, advantages, minibatches
from torchnorm.training.algorithms.ppo_config import PPOConfig

ADAPTIVE_FACTOR, SLOWEST, FASTEST = 1.5, 1e-5, 1e-2


class PPOAlgorithm(Algorithm):
    NAME, CONFIG, AGENT = "ppo", PPOConfig, PPOAgent
    storage: Rollout

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        head, envs = self.agent.actions, self.config.num_envs
        self.optimizer = self._adam(self.agent.parameters(), eps=1e-5)
        self._noise = self.optimizer.parameters[0].new_zeros(envs, head.size)
        self.storage = Rollout(self.agent.obs_spec, head.mode(self._noise)[0], envs)
        self._policy = self._for_acting(self._explore)
        self._gradient_of = self._compiled(self._compute_gradient)

    def _explore(self, obs: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        head = self.agent.actions
        sample = head.sample(self.agent.actor_output(obs), noise)
        return sample, call(head, sample)

    def act(self, obs: Any) -> Tensor:
        noise = self.agent.actions.fill_noise(self._noise, self.generator)
        with self._acting():
            self._sample, action = map(self._kept, self._policy(obs, noise))
        return action

    def record(self, step: Transition) -> None:
        self.storage.add(step._replace(action=self._sample, reward=self.rewards.observe(step)))

    def is_due(self, steps: int) -> bool:
        return len(self.storage) >= self.config.num_steps

    def steps_before_learning(self) -> int:
        return int(self.config.num_steps * self.config.num_envs * self.ranks.size)

    def unlearned_steps(self) -> int:
        return self.steps_before_learning()

    def anneals(self) -> bool:
        return super().anneals() and self.config.adaptive_kl is None

    def update(self, progress: float) -> dict[str, Tensor]:
        agent, rollout = self.agent, self.storage.data()
        self.storage.clear()
        if self.config.adaptive_kl is None:
            self._schedule(progress)
        raw_obs = self.storage.observations(rollout, "obs")
        rows = len(rollout) // self.config.num_minibatches
        is_large = self.device.type == "cpu" and rows >= LEAST_ROWS
        with torch.no_grad(), LargeBatches() if is_large else nullcontext():
            inputs = agent.network_inputs(raw_obs)
            samples, metrics = self._prepare_samples(rollout, *inputs)
        is_large = is_large and not self.config.compile
        with self._training_mode(), LargeBatches() if is_large else nullcontext():
            metrics |= self._optimize(inputs, samples)
        # Only now: statistics that moved earlier would move the probability ratio away from 1.
        if agent.obs_norm is not None:
            agent.obs_norm.update(raw_obs, rollout["valid"])
        self.ranks.sync(agent)
        self.ranks.share_buffers(agent)
        return {**metrics, "charts/learning_rate": self.learning_rate}

    def _prepare_samples(
        self, rollout: TensorDict, actor_input: Any, critic_input: Any
    ) -> tuple[TensorDict, dict[str, Tensor]]:
        """Adds values, advantages and log-probabilities, by the same weights that acted."""
        agent, config, valid = self.agent, self.config, rollout["valid"]
        output, own_value = agent.actor(actor_input), agent.critic(critic_input)[:, 0]
        value = own_value if agent.value_norm is None else agent.value_norm.inverse(own_value)
        next_value = agent.value(self.storage.observations(rollout, "next"))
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
        samples = rollout.select("action", "valid")
        samples["log_prob"] = agent.actions.log_prob(output, rollout["action"])
        samples.update({"value": own_value, "target": target, "advantage": advantage})
        return samples, metrics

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
        parts = [gradient.flatten() for gradient in self.optimizer.gradients(loss)]
        return torch.cat(parts), policy_loss.detach(), value_loss.detach(), log_ratio.detach()

    def _optimize(self, inputs: tuple[Any, Any], samples: TensorDict) -> dict[str, Tensor]:
        """The metrics are of the last pass over the rollout."""
        config, optimizer = self.config, self.optimizer
        optimizer.find_learning()
        # Views of one vector, which is exchanged and clipped at once.
        sizes = [weight.numel() for weight in optimizer.learning]
        clipped = self._noise.new_empty(sum(sizes))
        gradients = list(map(Tensor.view_as, clipped.split(sizes), optimizer.learning))
        stopped = None if config.target_kl is None else torch.zeros((), device=self.device)
        for _ in range(config.update_epochs):
            history = []
            for batch in minibatches(inputs, samples, config.num_minibatches, self.generator):
                gradient, *measures = self._gradient_of(batch)
                history.append((*map(self._kept, measures), batch.weight))
                if config.target_kl or config.adaptive_kl:
                    self._react_to_kl(_approximate_kl(measures[-1], batch.weight), stopped)
                self.ranks.average(gradient)
                norm = torch.linalg.vector_norm(gradient)
                torch.mul(
                    gradient, (config.max_grad_norm / (norm + 1e-6)).clamp_(max=1), out=clipped
                )
                optimizer.step(gradients, skip=stopped)
            if stopped is not None and stopped.is_cpu and stopped:  # a GPU idles through the rest
                break
        policy_loss, value_loss, log_ratio, weight = map(torch.stack, zip(*history, strict=True))
        is_clipped = (log_ratio.exp() - 1).abs() > config.clip_coef
        return {
            "losses/policy_loss": policy_loss.mean(),
            "losses/value_loss": value_loss.mean(),
            "losses/approx_kl": _approximate_kl(log_ratio, weight),
            "losses/clip_fraction": (is_clipped * weight).mean(),
        }

    def _react_to_kl(self, kl: Tensor, stopped: Tensor | None) -> None:
        self.ranks.average(kl)
        if (wanted := self.config.adaptive_kl) is not None:
            rate = self.learning_rate
            slower = (rate / ADAPTIVE_FACTOR).clamp(min=SLOWEST)
            faster = (rate * ADAPTIVE_FACTOR).clamp(max=FASTEST)
            adapted = slower.where(kl > 2 * wanted, faster.where(kl < wanted / 2, rate))
            rate.copy_(adapted if stopped is None else rate.where(stopped > 0, adapted))
        if stopped is not None:
            stopped.masked_fill_(kl > 1.5 * self.config.target_kl, 1)

    def end_episodes(self, envs: list[int]) -> None:
        super().end_episodes(envs)
        self.storage.end_episodes(envs)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state, "learning_rate": float(self.learning_rate)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.learning_rate.fill_(state["learning_rate"])


def _approximate_kl(log_ratio: Tensor, weight: Tensor) -> Tensor:
    return ((log_ratio.expm1() - log_ratio) * weight).mean()


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum() / valid.sum()


def _var(values: Tensor, valid: Tensor) -> Tensor:
    return _mean((values - _mean(values, valid)).square(), valid)
