"""Proximal policy optimization."""

from typing import Any

import torch
from torch import Tensor

from torchnorm.agents import PPOAgent
from torchnorm.agents._mlp import call
from torchnorm.nested import pick
from torchnorm.spaces import assemble
from torchnorm.training._adam import make_adam, take_step
from torchnorm.training._config import PPOConfig
from torchnorm.training._storage import Storage
from torchnorm.training._trainer import Rows, Trainer


class PPO(Trainer):
    __doc__ = f"PPO, with CleanRL's defaults but no value clip.\n{Trainer.__doc__}"

    _CONFIG = PPOConfig
    _AGENT = PPOAgent

    def _set_up(self) -> None:
        head, capacity = self.agent.actions, self.config.num_steps * self.config.num_envs
        example = head.mode(torch.zeros(head.size))
        self._storage = Storage(capacity, self.agent._obs_spec, example, self._device)
        self._parameters = list(self.agent.parameters())
        self._optimizers = {"agent": make_adam(self._parameters, self.config.learning_rate, 1e-5)}
        # All gradients are views of one vector, which is cleared, exchanged and clipped at once.
        self._gradient = self._parameters[0].new_zeros(sum(p.numel() for p in self._parameters))

    def _steps_before_learning(self) -> int:
        return int(self.config.num_steps * self._stride)

    def _choose(self, obs: Any) -> tuple[Tensor, Tensor]:
        agent, head = self.agent, self.agent.actions
        action = head.sample(call(agent.actor, agent._normalized(obs)), self._generator)
        return action, call(head, action)

    def _digest(self, rows: Rows, obs: Any) -> dict[str, Any] | None:
        self._storage.add({**rows, "reward": self._scale_rewards(rows)})
        if self._storage.size < self._storage.capacity:
            return None
        rate = self._schedule(self.steps - self._steps_before_learning())
        metrics = self._update()
        self._storage.clear()
        return {**metrics, "charts/learning_rate": rate}

    def _update(self) -> dict[str, Tensor]:
        agent, config, storage = self.agent, self.config, self._storage
        raw_obs = storage.observations("obs")
        with torch.no_grad():
            obs, action = agent._normalized(raw_obs), storage.columns["action"]
            # Weights and statistics stood still during the rollout, so this is the acting policy.
            log_prob = agent.actions.log_prob(agent.actor(obs), action)
            value = agent.value(raw_obs)
            advantage = self._advantages(value, agent.value(storage.observations("next")))
            target = advantage + value
            if agent.value_norm is not None:
                agent.value_norm.update(target, storage.columns["valid"])
                self._ranks.sync(agent.value_norm)
                # The value clip is around the critic's own output, whatever the statistics are now.
                target, value = agent.value_norm(target), agent.critic(obs).squeeze(-1)
        entries = [pick(obs, path) for path, _ in agent._obs_spec.leaves()]
        scalars = torch.stack(
            [log_prob, value, advantage, target, storage.columns["valid"].float()]
        )

        parts = self._gradient.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter) if parameter.requires_grad else None
        for _ in range(config.update_epochs):
            order = torch.randperm(storage.capacity, generator=self._generator, device=self._device)
            for rows in order.tensor_split(config.num_minibatches):
                *chosen, taken = (column.index_select(0, rows) for column in (*entries, action))
                batch = assemble(agent._obs_spec, iter(chosen))
                losses = self._descend(batch, taken, *scalars.index_select(1, rows).unbind())

        # Only now: statistics that moved earlier would move the probability ratio away from 1.
        if agent.obs_norm is not None:
            agent.obs_norm.update(raw_obs)
        self._ranks.sync(agent)
        return losses

    def _advantages(self, value: Tensor, next_value: Tensor) -> Tensor:
        """GAE. Only a truncated episode bootstraps from its last observation."""
        config, columns = self.config, self._storage.columns
        future = config.gamma * next_value * ~columns["terminated"]
        advantage = ((columns["reward"] + future - value) * columns["valid"]).view(
            config.num_steps, -1
        )
        carry = (config.gamma * config.gae_lambda * ~columns["ended"]).view_as(advantage)
        # A[t] += carry[t] * A[t + 1], in log(T) passes that each double the horizon covered.
        reach = 1
        while reach < config.num_steps:
            advantage[:-reach] += carry[:-reach] * advantage[reach:]
            carry[:-reach] = carry[:-reach] * carry[reach:]
            reach *= 2
        return advantage.flatten()

    def _descend(
        self,
        obs: Any,
        action: Tensor,
        old_log_prob: Tensor,
        old_value: Tensor,
        advantage: Tensor,
        target: Tensor,
        valid: Tensor,
    ) -> dict[str, Tensor]:
        agent, config = self.agent, self.config
        std, mean = torch.std_mean(advantage)
        advantage = (advantage - mean) / (std + 1e-8) * valid
        output = agent.actor(obs)
        ratio = (agent.actions.log_prob(output, action) - old_log_prob).exp()
        clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()

        value = agent.critic(obs).squeeze(-1)
        errors = (value - target).square()
        if config.clip_vloss:
            held = value.clamp(old_value - config.clip_coef, old_value + config.clip_coef)
            errors = torch.maximum(errors, (held - target).square())
        value_loss = 0.5 * errors.mean()
        loss = policy_loss.add(value_loss, alpha=config.vf_coef)
        if config.ent_coef:
            loss = loss - config.ent_coef * agent.actions.entropy(output).mean()

        self._gradient.zero_()
        loss.backward()
        self._ranks.average(self._gradient)
        norm = torch.linalg.vector_norm(self._gradient)
        self._gradient.mul_((config.max_grad_norm / (norm + 1e-6)).clamp_(max=1))
        take_step(self._optimizers["agent"])
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
        }

    def _restore_local(self, state: dict[str, Any]) -> list[int]:
        lost = super()._restore_local(state)
        if self._storage.size:  # their advantages must not reach into the new episodes
            last_step = self._storage.size - self.config.num_envs
            self._storage.columns["ended"][[last_step + i for i in lost]] = True
        return lost
