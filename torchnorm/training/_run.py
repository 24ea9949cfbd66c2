"""All that a run consists of, and how it is saved."""

import dataclasses
import math
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch

from torchnorm import files, options
from torchnorm.acting import AgentActor
from torchnorm.agents._files import agent_content
from torchnorm.distributed.ranks import Ranks
from torchnorm.envs import making
from torchnorm.envs.batch import BatchSource
from torchnorm.envs.protocols import core_of
from torchnorm.envs.record import record_of
from torchnorm.envs.serial import SerialSource
from torchnorm.envs.source import DIVERGED, Episode, Source, seed_for, take_over
from torchnorm.envs.stack import is_a
from torchnorm.files import archive
from torchnorm.probe import Recorder, make_probe
from torchnorm.training import _setup
from torchnorm.training._callbacks import Callback
from torchnorm.training._evaluator import Evaluator
from torchnorm.training._out import OutFile
from torchnorm.training._randomness import Randomness
from torchnorm.training.algorithms.base import Algorithm

RECENT_EPISODES = 100


@dataclasses.dataclass(frozen=True)
class Parts:
    """For the rest of torchnorm, such as `resume`. They may change in any release."""

    source: Source
    algorithm: Algorithm
    ranks: Ranks
    randomness: Randomness
    out: OutFile | None
    recorder: Recorder


class Run:
    """A trainer without its loop: the environments, the agent and the counters, and saving them."""

    ALGORITHM: ClassVar[type[Algorithm]]

    def __init__(
        self,
        env_id: str | None = None,
        *,
        env_fn: Callable[[], Any] | None = None,
        env_kwargs: dict[str, Any] | None = None,
        eval_env_fn: Callable[[], Any] | None = None,
        agent: Any = None,
        callbacks: Iterable[Callback] = (),
        device: str | torch.device | None = None,
        out: files.FilePath | None = None,
        overwrite: bool = False,
        log_dir: files.FilePath | None = None,
        progress: bool = True,
        distributed: bool = False,
        **hyperparameters: Any,
    ) -> None:
        """Make the environments and the agent. `learn()` starts the training.

        Args:
            env_id: The id of a registered gymnasium environment. Give this or `env_fn`.
            env_fn: A function that makes a new environment each time it is called. It may also make
                a whole batch, such as a vector environment, and is then called once.
            env_kwargs: Arguments for `gym.make`, with `env_id`.
            eval_env_fn: A function that makes the environment for `eval_every`. By default it is
                made like those of training; a batch from `env_fn` needs this.
            agent: An agent to train, in place of a new one. Its layers and normalizers stay, and so
                does its discount unless you give `gamma=`.
            callbacks: Instances of `Callback`, which are called in this order.
            device: Where the networks and the stored transitions live. By default the simulator's
                device, else CUDA if there is a GPU, else the CPU.
            out: The file that `learn` saves to: at the start, every `checkpoint_every` steps, and
                when it stops. By default nothing is saved.
            overwrite: Replace a file at `out` that belongs to another run.
            log_dir: A folder for TensorBoard logs.
            progress: Show a progress bar.
            distributed: Train one agent together with all processes of the default process group.
                Only PPO can.
            **hyperparameters: Such as `total_timesteps` and `learning_rate`. `torchnorm train ppo
                --help` lists PPO's, and likewise for the others.

        Attributes:
            agent (Agent): The agent that is being trained.
            steps (int): The steps taken so far, summed over all environments and processes.
            evaluations (list): The step and the mean return of each evaluation.
        """
        kind = self.ALGORITHM
        config: Any = kind.CONFIG.from_options(hyperparameters)
        self._callbacks = _setup.checked_callbacks(callbacks)
        self._log_dir = None if log_dir is None else files.resolved(log_dir)
        self._progress = options.flag("progress", progress)
        out_file = None if out is None else OutFile(out, options.flag("overwrite", overwrite))
        ranks = Ranks(options.flag("distributed", distributed))
        if out_file is not None:
            ranks.on_first(out_file.require_ours)
        env_fn = making.env_factory(env_id, env_fn, env_kwargs)
        self._envs = envs = _setup.make_envs(env_fn, config, config.eval_every and not eval_env_fn)
        device = _setup.chosen_device(device, envs)
        if agent is None:
            self.agent = _setup.new_agent(kind.AGENT, envs, config)
        else:
            self.agent = _setup.checked_agent(agent, kind.AGENT, envs)
        config = _setup.config_for(self.agent, kind.AGENT, config, hyperparameters)
        config = dataclasses.replace(config, num_envs=envs.num_envs)
        config.check_sizes()
        ranks.share_weights(self.agent.to(device))

        key = config.seed, ranks.rank
        randomness = Randomness(key, device, envs.is_batch)
        algorithm = kind(self.agent, config, ranks, randomness.generator)
        source = self._make_source(config, device, key)
        for env in envs.members:
            take_over(env, source)
        recorder = Recorder(source, self.agent.actor_spec, self.agent.action_spec)
        self.parts = Parts(source, algorithm, ranks, randomness, out_file, recorder)
        if self.agent.reward_norm is not None:
            self.agent.reward_norm.gamma = config.gamma
        self.agent.env_record, self.agent.inheritance = envs.record, None
        self._evaluator = Evaluator(eval_env_fn or env_fn, envs.members)
        self._total_envs = envs.num_envs * ranks.size
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._recent_lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        self._unreported: list[Episode] = []
        self._goal = 0
        self._mid_step = False
        self._in_unshared_callback = False  # the other ranks cannot join a save then
        self.steps = 0
        self.evaluations: list[tuple[int, float]] = []

    def _make_source(self, config: Any, device: torch.device, key: tuple[int, int]) -> Source:
        members, whole_history = self._envs.members, config.whole_history
        specs = self.agent.obs_spec, self.agent.action_spec
        if not self._envs.is_batch:
            return SerialSource(members, *specs, device, key, whole_history)
        needs_final_obs = self.ALGORITHM.NEEDS_FINAL_OBS
        return BatchSource(
            members[0], *specs, device, seed_for(*key), whole_history, needs_final_obs
        )

    @property
    def config(self) -> Any:
        """The hyperparameters, as attributes: `trainer.config.gamma`."""
        return self.parts.algorithm.config

    @config.setter
    def config(self, config: Any) -> None:
        self.parts.algorithm.config = config

    @property
    def mean_return(self) -> float:
        """The mean raw return of this process's last 100 episodes; NaN before the first ends."""
        return statistics.fmean(self._recent_returns or [math.nan])

    @property
    def skipped_steps(self) -> int:
        """How many steps were left out because of a NaN, an infinity or a huge value."""
        return self.parts.source.skipped_steps

    @property
    def rank(self) -> int:
        """This process's number among those that train together; 0 if it is alone."""
        return self.parts.ranks.rank

    def has_just_passed(self, period: int) -> bool:
        """Whether the last step reached or passed a multiple of `period`. Always False for 0.

        Use it in a callback: with several environments, `steps` skips most numbers.
        """
        return period > 0 and self.steps % period < self._total_envs

    def close(self) -> None:
        """Close the environments."""
        self.parts.source.close()
        self._evaluator.close()

    def _collect_episodes(self) -> None:
        for episode in self.parts.source.finished_episodes():
            self._recent_returns.append(episode.total_reward)
            self._recent_lengths.append(episode.length)
            self._unreported.append(episode)

    def _restart_if_disturbed(self) -> None:
        if self.parts.source.is_disturbed:
            self.parts.source.is_disturbed = False
            if self.steps:
                self._restart_episodes("Something else has played in the training environment")

    def _restart_episodes(self, reason: str) -> None:
        self._collect_episodes()
        self.parts.source.restart(self.steps)
        self.parts.recorder.interrupt()
        self.parts.algorithm.end_episodes(list(range(self.config.num_envs)))
        self._mid_step = False
        warnings.warn(f"{reason}, so all episodes start anew.", stacklevel=3)

    def _weights_are_finite(self) -> torch.Tensor:
        return torch.stack([weight.isfinite().all() for weight in self.agent.parameters()]).all()

    def write_run(self, path: files.FilePath, to_out: bool = False) -> None:
        """Internal. Saves the run. All ranks must call it, and rank 0 writes the file."""
        if self._mid_step:
            raise RuntimeError(
                "The trainer was stopped inside a step, so a file would not resume exactly. "
                "Resume the last checkpoint, or save trainer.agent alone."
            )
        if self._in_unshared_callback:
            raise RuntimeError("All ranks must save a run together: in on_step or on_update.")
        self._restart_if_disturbed()
        if not self._weights_are_finite():
            raise RuntimeError(f"The weights hold NaN or infinity. {DIVERGED}")
        self._collect_episodes()
        everyone, out = self.parts.ranks.gather(self._own_state()), self.parts.out

        def write(target: Path) -> str:
            trainer = {**self._shared_state(), "ranks": [state for state, _ in everyone]}
            large = {f"{i}/{k}": v for i, (_, rows) in enumerate(everyone) for k, v in rows.items()}
            return archive.write(target, {**self.agent_sections(), "trainer": trainer}, large)

        def save() -> None:
            if out is not None and to_out:
                out.save(write, self.steps)
            elif out is not None and files.resolved(path) == out.path:
                out.claim(write(out.path), self.steps)
            else:
                write(Path(path))

        self.parts.ranks.on_first(save)

    def agent_sections(self) -> dict[str, Any]:
        """Internal. The agent and its probe, for a file."""
        sections = {"agent": agent_content(self.agent)}
        if (trace := self.parts.recorder.trace()) is not None:
            try:
                probe = make_probe(
                    trace, AgentActor(self.agent), self.mean_return, from_training=True
                )
                sections["probe"] = probe.to_plain()
            except Exception as error:  # training never calls a subclass's own forward
                warnings.warn(f"The file gets no probe: agent(obs) raised {error!r}.", stacklevel=2)
        return sections

    def _shared_state(self) -> dict[str, Any]:
        # Some environments change the attributes by which they are recognized as they run.
        is_cheap = not is_a(core_of(self._envs.members[0]), "AsyncVectorEnv")
        return {
            "algorithm": self.ALGORITHM.NAME,
            "config": vars(self.config),
            "steps": self.steps,
            "goal": min(self._goal, self.steps),
            "evaluations": self.evaluations,
            "device": self.parts.algorithm.device.type,
            "log_dir": self._log_dir and str(self._log_dir),
            "environment": record_of(self._envs.members[0]) if is_cheap else None,
            "recorder": self.parts.recorder.phase,
            "learner": self.parts.algorithm.state_dict(),
        }

    def _own_state(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """What differs from rank to rank, and the columns of its stored transitions."""
        algorithm, keeps_rows = self.parts.algorithm, getattr(self.config, "save_replay", True)
        columns, position = algorithm.storage.saved() if keeps_rows else ({}, None)
        state = {
            "source": self.parts.source.state_dict(),
            "rewards": algorithm.rewards.state_dict(),
            "recent_returns": list(self._recent_returns),
            "recent_lengths": list(self._recent_lengths),
            "skipped_steps": self.skipped_steps,
            "position": position,
        }
        return state, columns

    def restore_counters(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        """Internal."""
        self.steps, self._goal = shared["steps"], shared["goal"]
        self.evaluations = list(shared["evaluations"])
        self._recent_returns.extend(own["recent_returns"])
        self._recent_lengths.extend(own["recent_lengths"])
        self.parts.source.skipped_steps = own["skipped_steps"]

    def steps_until(self, step: int) -> int:
        """Internal. The argument with which `learn` stops at `step`."""
        return step - self._goal
