"""Soft actor-critic."""

import copy
from typing import Any

import torch
from torch import Tensor

from torchnorm.agents import SACAgent
from torchnorm.training._adam import make_adam, take_step
from torchnorm.training._config import SACConfig
from torchnorm.training._storage import Storage
from torchnorm.training._trainer import Rows, Trainer


class SAC(Trainer):
    __doc__ = f"Soft actor-critic, with SB3's defaults and update rule.\n{Trainer.__doc__}"

    _CONFIG = SACConfig
    _AGENT = SACAgent

    def _set_up(self) -> None:
        if self._ranks.size > 1:
            raise ValueError("SAC trains in one process. PPO can use several.")
        agent, example = self.agent, torch.zeros(self.agent.actions.size)
        self._storage = Storage(self.config.buffer_size, agent._obs_spec, example, self._device)
        self._target = copy.deepcopy(agent.critic).requires_grad_(False)
        self._log_alpha = torch.zeros((), device=self._device, requires_grad=True)
        self._policy_parameters = [*agent.actor.parameters(), self._log_alpha]
        self._critic_parameters = list(agent.critic.parameters())
        self._target_parameters = list(self._target.parameters())
        self._optimizers = {
            "policy": make_adam(self._policy_parameters, self.config.learning_rate, 1e-8),
            "critic": make_adam(self._critic_parameters, self.config.learning_rate, 1e-8),
        }
        self._untrained_steps = 0

    def _steps_before_learning(self) -> int:
        return int(min(self.config.learning_starts, self.config.buffer_size))

    def _choose(self, obs: Any) -> tuple[Tensor, Tensor]:
        agent = self.agent
        if self.steps < self.config.learning_starts:
            unit = torch.empty(len(self._envs), agent.actions.size, device=self._device)
            unit.uniform_(-1, 1, generator=self._generator)
        else:
            unit, _ = agent._sample(agent._normalized(obs), self._generator)
        return unit, agent.actions.to_bounds(unit)

    def _digest(self, rows: Rows, obs: Any) -> dict[str, Any] | None:
        config, valid = self.config, rows["valid"]
        if self.agent.obs_norm is not None:
            self.agent.obs_norm.update(obs)
        self._scale_rewards(rows)  # replay keeps raw rewards, which are scaled when sampled
        self._storage.add(rows if valid.all() else {k: v[valid] for k, v in rows.items()})
        if self._storage.size < max(self._steps_before_learning(), 1):
            return None
        self._untrained_steps += self._stride
        if config.train_every == "episode":
            due = rows["ended"].any()
        else:
            due = self._untrained_steps >= config.train_every * self._stride
        if not due:
            return None
        rate = self._schedule(self.steps - self._untrained_steps)
        for _ in range(config.gradient_steps or self._untrained_steps):
            size = (config.batch_size,)
            metrics = self._update(
                torch.randint(
                    self._storage.size, size, generator=self._generator, device=self._device
                )
            )
        logged = self.steps % 100 < self._untrained_steps
        self._untrained_steps = 0
        return {**metrics, "charts/learning_rate": rate} if logged else None

    def _update(self, rows: Tensor) -> dict[str, Tensor]:
        agent, storage = self.agent, self._storage
        obs, next_obs = (agent._normalized(storage.observations(k, rows)) for k in ("obs", "next"))
        action, reward, terminated = (
            storage.columns[name].index_select(0, rows)
            for name in ("action", "reward", "terminated")
        )
        new_action, log_prob = agent._sample(obs, self._generator)
        with torch.no_grad():
            alpha = self._log_alpha.exp()
            next_action, next_log_prob = agent._sample(next_obs, self._generator)
            future = self._target(next_obs, next_action).amin(-1) - alpha * next_log_prob
            reward = reward if agent.reward_norm is None else agent.reward_norm(reward)
            wanted = reward + self.config.gamma * future * ~terminated

        critic_loss = (agent.critic(obs, action) - wanted[:, None]).square().mean()
        self._descend("critic", critic_loss, self._critic_parameters)

        actor_loss = (alpha * log_prob - agent.critic(obs, new_action).min(-1).values).mean()
        # The log temperature, not the temperature itself, whose loss has made runs diverge.
        alpha_loss = -self._log_alpha * (log_prob.detach().mean() - agent.actions.size)
        self._descend("policy", actor_loss + alpha_loss, self._policy_parameters)

        with torch.no_grad():
            torch._foreach_lerp_(self._target_parameters, self._critic_parameters, self.config.tau)
        losses = {
            "losses/critic_loss": critic_loss.detach(),
            "losses/actor_loss": actor_loss.detach(),
        }
        return {**losses, "charts/alpha": alpha}

    def _descend(self, name: str, loss: Tensor, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = None
        if learning := [parameter for parameter in parameters if parameter.requires_grad]:
            loss.backward(inputs=learning)
            take_step(self._optimizers[name])

    def _shared_state(self) -> dict[str, Any]:
        return {
            **super()._shared_state(),
            "target": dict(self._target.state_dict()),
            "log_alpha": self._log_alpha.detach(),
            "untrained_steps": self._untrained_steps,
        }

    def _restore_shared(self, state: dict[str, Any]) -> None:
        super()._restore_shared(state)
        self._target.load_state_dict(state["target"])
        self._log_alpha.detach().copy_(state["log_alpha"])
        self._untrained_steps = state["untrained_steps"]
