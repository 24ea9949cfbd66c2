"""The loop that PPO and SAC share: step, learn, evaluate, save.

No random generator's state is saved. One generator is seeded anew at every step from the run's
seed and the step count, and every episode has a seed of its own.
"""

import math
import os
import statistics
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchnorm import files
from torchnorm.agents._files import agent_content
from torchnorm.distributed.ranks import Ranks
from torchnorm.envs import making
from torchnorm.envs.record import record_of
from torchnorm.evaluate import evaluate
from torchnorm.files import archive
from torchnorm.returns import Returns
from torchnorm.spaces import assemble
from torchnorm.training import _setup
from torchnorm.training._adam import restore_state
from torchnorm.training._episodes import Episodes
from torchnorm.training._reporting import Reporter
from torchnorm.training._signals import deferred_signals, exit_for
from torchnorm.training._storage import Storage

Self = TypeVar("Self", bound="Trainer")
Rows = dict[str, np.ndarray]

EVALUATION_SEED = 1 << 31  # training episodes' seeds are all below it
_DIVERGED = "Training diverged; the last checkpoint is unchanged. Lower learning_rate."


class Trainer:
    """
    Args:
        env_id: A registered environment. Or give `env_fn`, a function that makes one.
        env_kwargs: Arguments for `gym.make`.
        agent: An agent to train, in place of a new one.
        device: Where networks and transitions live. Default: CUDA if there is one.
        out: The file that `learn` saves to: at the start, periodically, and when it stops.
        overwrite: Allow `out` to exist already.
        log_dir: A folder for TensorBoard logs.
        progress: Show a progress bar.
        distributed: Train together with all ranks of the default process group (PPO only).
        hyperparameters: See `torchnorm train ppo --help` and `torchnorm train sac --help`.
    """

    _CONFIG: ClassVar[Any]
    _AGENT: ClassVar[Any]
    _storage: Storage
    _optimizers: dict[str, torch.optim.Optimizer]

    def __init__(
        self,
        env_id: str | None = None,
        *,
        env_fn: Callable[[], Any] | None = None,
        env_kwargs: dict[str, Any] | None = None,
        agent: Any = None,
        device: str | torch.device | None = None,
        out: files.FilePath | None = None,
        overwrite: bool = False,
        log_dir: files.FilePath | None = None,
        progress: bool = True,
        distributed: bool = False,
        **hyperparameters: Any,
    ) -> None:
        self.config = self._CONFIG(**hyperparameters)
        self._device = _setup.chosen_device(device)
        self._ranks = Ranks(distributed, self._device)
        self._out, self._overwrite = out, overwrite
        self._log_dir, self._progress = log_dir, progress
        self._ranks.on_first(self._refuse_to_overwrite)
        self._env_fn = making.env_factory(env_id, env_fn, env_kwargs)
        envs = _setup.make_envs(self._env_fn, self.config)
        if agent is None:
            agent = _setup.new_agent(self._AGENT, envs[0], self.config)
        self.agent = _setup.checked_agent(agent, self._AGENT, envs[0])
        self.config = _setup.config_for(self.agent, self.config, hyperparameters)
        if self.agent.reward_norm is not None:
            self.agent.reward_norm.gamma = self.config.gamma
        self.agent._env_record = record_of(envs[0])
        self._ranks.share_weights(self.agent.to(self._device))

        specs = self.agent._obs_spec, self.agent._action_spec
        key = self.config.seed, self._ranks.rank
        self._envs = [
            Episodes(env, specs, (*key, i), self.config.whole_history) for i, env in enumerate(envs)
        ]
        self._noise_seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        self._generator = torch.Generator(self._device)
        self._returns = torch.zeros(len(envs), dtype=torch.float64, device=self._device)
        self._recent_returns: deque[float] = deque(maxlen=100)
        self._stride = len(envs) * self._ranks.size
        self._goal = 0
        self._mid_step = False
        self.steps = 0
        self.skipped_steps = 0
        self.evaluations: list[tuple[int, float]] = []
        self._set_up()

    def _set_up(self) -> None:
        """Create the storage and the optimizers."""
        raise NotImplementedError

    def _steps_before_learning(self) -> int:
        raise NotImplementedError

    def _choose(self, obs: Any) -> tuple[Tensor, Tensor]:
        """The actions as they are stored, and as the environments take them."""
        raise NotImplementedError

    def _digest(self, rows: Rows, obs: Any) -> dict[str, Any] | None:
        """Store one step of all environments and learn if it is time. Returns values to log."""
        raise NotImplementedError

    @property
    def mean_return(self) -> float:
        """The mean raw return of this process's last 100 episodes; NaN before the first ends."""
        return statistics.fmean(self._recent_returns) if self._recent_returns else float("nan")

    def learn(self: Self, steps: int | None = None) -> Self:
        """Take `steps` more environment steps, or all that remain. Splitting changes nothing.

        Ctrl-C and SIGTERM finish the step, save to `out`, and then take their usual effect.
        """
        self._goal = self._next_goal(steps)
        if (needed := self._steps_before_learning()) > max(self._goal, self.config.total_timesteps):
            warnings.warn(
                f"This run is too short to learn anything: the first gradient step comes after "
                f"{needed} steps, and total_timesteps is {self.config.total_timesteps}.",
                stacklevel=2,
            )
        first = self._ranks.rank == 0
        progress, log_dir = self._progress and first, self._log_dir if first else None
        with deferred_signals() as signals:
            self._ranks.on_first(self._refuse_to_overwrite)
            reporter = Reporter(self.steps, self._goal, progress, log_dir)
            try:
                self._save_to_out()  # an unwritable file fails before any training
                stop = self._run(reporter, signals)
            finally:
                reporter.close()
                self._goal = min(self._goal, self.steps)
            self._save_to_out()
        if stop := stop or max(signals, default=0):
            raise exit_for(stop)
        return self

    def _next_goal(self, steps: int | None) -> int:
        total = self.config.total_timesteps
        if steps is None:
            return max(total, self._goal)
        if steps < 0 or steps % 1:
            raise ValueError(f"steps must be an integer, 0 or more, got {steps!r}")
        if self.config.anneal_lr and self._goal + steps > total:
            raise ValueError(
                f"The learning rate reaches 0 at total_timesteps={total}, and {steps} more steps "
                f"would end at {self._goal + steps}. Raise total_timesteps."
            )
        return self._goal + int(steps)

    def _run(self, reporter: Reporter, signals: list[int]) -> int:
        """Returns the signal that stopped the run, or 0."""
        config, stop = self.config, 0
        while self.steps < self._goal and not stop:
            self._mid_step = True
            metrics = self._digest(*self._step_environments())
            for env in self._envs:
                while env.finished_returns:
                    self._recent_returns.append(env.finished_returns.pop())
                    reporter.log(self.steps, {"charts/episodic_return": self._recent_returns[-1]})
                    reporter.show(self.steps, "mean_return", self.mean_return)
            self._mid_step = False
            reporter.advance(self._stride)
            if metrics:
                self._require_finite_weights()  # discrete actions would never show it
                reporter.log(self.steps, {**metrics, "charts/skipped_steps": self.skipped_steps})
            if self._is_due(config.eval_every) and self._ranks.rank == 0:
                result = evaluate(self.agent, self._env_fn, config.eval_episodes, EVALUATION_SEED)
                self.evaluations.append((self.steps, result.mean_return))
                reporter.show(self.steps, "eval_return", result.mean_return)
            if self._is_due(config.checkpoint_every):
                self._save_to_out()
            # Ranks get a signal at different steps, and can agree only where they meet anyway.
            if self._ranks.size == 1 or metrics:
                stop = self._ranks.largest(max(signals, default=0))
        return stop

    def _require_finite_weights(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self.agent.parameters()]).all():
            raise RuntimeError(f"The weights hold NaN or infinity. {_DIVERGED}")

    def _is_due(self, period: int) -> bool:
        return period > 0 and self.steps % period < self._stride

    def _step_environments(self) -> tuple[Rows, Any]:
        for env in self._envs:
            if not env.obs:
                env.start_episode()
        self._generator.manual_seed(self._noise_seed + self.steps)
        entries = [np.array(entry) for entry in zip(*(env.obs for env in self._envs), strict=True)]
        obs = assemble(self.agent._obs_spec, iter(entries))
        with torch.inference_mode():
            stored, action = self._choose(obs)
            actions = self.agent._to_env(action)
        if not math.isfinite(sum(actions.ravel().tolist())):
            raise RuntimeError(f"The policy gives NaN actions. {_DIVERGED}")
        rows = {"action": stored.cpu().numpy().copy()}
        steps = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        next_obs, *columns = zip(*steps, strict=True)
        rows.update(
            zip(("reward", "terminated", "ended", "valid"), map(np.array, columns), strict=True)
        )
        for i, (entry, after) in enumerate(zip(entries, zip(*next_obs, strict=True), strict=True)):
            rows[f"obs_{i}"], rows[f"next_{i}"] = entry, np.array(after)
        self.steps += self._stride
        if skipped := columns[-1].count(False):
            if not self.skipped_steps:
                warnings.warn(
                    f"At step {self.steps} the environment gave NaN, infinity or a huge value. "
                    "Such steps are left out and end their episode; see `skipped_steps`.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            self.skipped_steps += skipped
            self._returns[torch.from_numpy(~rows["valid"])] = 0
        return rows, obs

    def _scale_rewards(self, rows: Rows) -> Any:
        """Learn from one step's rewards, and return them scaled."""
        if (norm := self.agent.reward_norm) is None:
            return rows["reward"]
        flags = rows["terminated"], rows["ended"], rows["valid"]
        scaled = norm.advance(Returns(self._returns), rows["reward"], *flags)
        return scaled if isinstance(scaled, np.ndarray) else scaled.cpu().numpy()

    def _schedule(self, step: int) -> float:
        """Set, and return, the learning rate for this environment step."""
        rate: float = self.config.learning_rate
        if self.config.anneal_lr:
            rate *= max(1 - step / self.config.total_timesteps, 0.0)
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = rate
        return rate

    def close(self) -> None:
        """Close the environments."""
        for env in self._envs:
            env.env.close()

    def _refuse_to_overwrite(self) -> None:
        if self._out is not None and not self._overwrite and os.path.isfile(self._out):
            raise FileExistsError(
                f"{os.fspath(self._out)} exists. Resume it, choose another file, or allow "
                "overwriting with overwrite=True or --overwrite."
            )

    def _save_to_out(self) -> None:
        if self._out is not None:
            self._save(self._out)
            self._overwrite = True  # the file is this run's now

    def _save(self, path: files.FilePath) -> None:
        if self._mid_step:
            raise RuntimeError(
                "The trainer was stopped inside a step, so a file would not resume exactly. "
                "Resume the last checkpoint, or save trainer.agent alone."
            )
        self._require_finite_weights()
        ranks = self._ranks.gather(self._local_state())
        trainer = {"config": vars(self.config), **self._shared_state(), "ranks": ranks}
        content = {"agent": agent_content(self.agent), "trainer": trainer}
        self._ranks.on_first(lambda: archive.write(path, content))

    def _shared_state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "goal": min(self._goal, self.steps),
            "evaluations": self.evaluations,
            "optimizers": {k: o.state_dict()["state"] for k, o in self._optimizers.items()},
        }

    def _restore_shared(self, state: dict[str, Any]) -> None:
        self.steps, self._goal = state["steps"], state["goal"]
        self.evaluations = list(state["evaluations"])
        for name, optimizer in self._optimizers.items():
            restore_state(optimizer, state["optimizers"][name])

    def _local_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        state = {
            "envs": [env.state() for env in self._envs if env.obs],
            "returns": self._returns.cpu(),
            "recent_returns": list(self._recent_returns),
            "skipped_steps": self.skipped_steps,
            "storage": self._storage.state() if getattr(self.config, "save_replay", True) else None,
        }
        if (norm := self.agent.reward_norm) is not None:  # it learns between syncs
            state["reward_norm"] = {name: b.cpu() for name, b in norm.learned_buffers().items()}
            state["reward_history"] = norm.sync_history.statistics()
        return state

    def _restore_local(self, state: dict[str, Any]) -> list[int]:
        """Returns the environments that did not come back to their saved state."""
        self._returns.copy_(state["returns"])
        self._recent_returns.extend(state["recent_returns"])
        self.skipped_steps = state["skipped_steps"]
        if state["storage"] is not None:
            self._storage.restore(state["storage"])
        if (norm := self.agent.reward_norm) is not None:
            norm.overwrite_learned(state["reward_norm"])
            norm.sync_history.restore(state["reward_history"])
        lost = [i for i, saved in enumerate(state["envs"]) if not self._envs[i].restore(saved)]
        self._returns[lost] = 0
        return lost
