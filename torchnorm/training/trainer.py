"""A trainer: its environments, agent and counters, and the loop that steps, learns and saves."""

import contextlib
import functools
import sys
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from torchnorm import files, options
from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv
from torchnorm.envs.record import texts_to_keep
from torchnorm.envs.source import DIVERGED, CutEpisode, Episode, claim
from torchnorm.features import Names
from torchnorm.held import cloned
from torchnorm.normalizers.tying import outermost_normalizers
from torchnorm.policy.recording import Recorder
from torchnorm.training import setup
from torchnorm.training.algorithm import AgentT, Algorithm, ConfigT
from torchnorm.training.callbacks import Callback, ProgressBar, TensorBoard
from torchnorm.training.counters import Counters
from torchnorm.training.out_file import OutFile
from torchnorm.training.randomness import Randomness
from torchnorm.training.ranks import Ranks
from torchnorm.training.run_state import RunState, weights_are_finite
from torchnorm.training.setup import Evaluator
from torchnorm.training.signals import deferred_signals, exit_for
from torchnorm.tuning.keeping import is_being_kept
from torchnorm.warning_classes import UnsavedRunWarning

Self = TypeVar("Self", bound="Trainer")
_COMPILING = "Compiling: the first steps and the first update can take a minute or two."
_STOP_REQUEST = 1 << 10  # above every signal's number


class Trainer(Generic[AgentT, ConfigT]):
    """Connects a source, which hides the environments, with an algorithm, which acts and learns."""

    ALGORITHM: type[Algorithm[AgentT, ConfigT]]

    def __init__(
        self,
        env_id: str | None = None,
        *,
        env_fn: MakeEnv | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        eval_env_fn: MakeEnv | None = None,
        agent: nn.Module | None = None,
        callbacks: Iterable[Callback] = (),
        device: str | torch.device | None = None,
        out: files.FilePath | None = None,
        overwrite: bool = False,
        log_dir: files.FilePath | None = None,
        progress: bool = True,
        distributed: bool = False,
        names: Names | None = None,
        **hyperparameters: object,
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
            names: The names of features and actions. By default the environment's, if it has any.
            **hyperparameters: Such as `total_timesteps` and `learning_rate`. `torchnorm train ppo
                --help` lists PPO's, and likewise for the others.

        Attributes:
            agent (Agent): The agent that is being trained.
        """
        kind = self.ALGORITHM
        config = kind.CONFIG.from_options(hyperparameters)
        self._callbacks = setup.checked_callbacks(callbacks)
        log_folder = None if log_dir is None else files.resolved(log_dir)
        self._progress = options.flag("progress", progress)
        out_file = None if out is None else OutFile(out, options.flag("overwrite", overwrite))
        ranks = Ranks(options.flag("distributed", distributed))
        if out_file is not None:
            ranks.on_first(out_file.require_ours)
        env_fn = making.env_factory(env_id, env_fn, env_kwargs)
        envs = setup.make_envs(env_fn, config, bool(config.eval_every) and not eval_env_fn)
        device = setup.chosen_device(device, envs)
        if agent is None:
            self.agent = setup.new_agent(kind.AGENT, envs, config)
        else:
            self.agent = setup.checked_agent(agent, kind.AGENT, envs)
        names = setup.names_for(self.agent, envs, names)
        config = setup.config_for(self.agent, kind.AGENT, config, hyperparameters)
        config = setup.config_in(envs, config, hyperparameters, ranks.size)
        self._evaluator = Evaluator(eval_env_fn or env_fn, envs.members)
        if config.eval_every and eval_env_fn:
            ranks.on_first(self._evaluator.try_out)
        ranks.share_weights(self.agent.to(device))

        key = config.seed, ranks.rank
        randomness = Randomness(key, device, envs.simulator is not None)
        algorithm = kind(self.agent, config, ranks, randomness.generator)
        source = setup.make_source(envs, algorithm, key)
        self._claim = claim(envs.members)
        self._source, self._algorithm, self._randomness = source, algorithm, randomness
        self._ranks, self._out, self._log_dir = ranks, out_file, log_folder
        self._recorder = Recorder(self.agent._actor_spec, self.agent._action_spec)
        self._counters = Counters()
        self._state = RunState(
            envs,
            source,
            algorithm,
            ranks,
            randomness,
            self._recorder,
            self._counters,
            log_folder,
            texts_to_keep(making.given_arguments(env_fn), envs.record),
        )
        if config.obs_count_limit and self.agent.obs_norm is not None:
            self.agent.obs_norm.limit_count(config.obs_count_limit)
        self._obs_spec = self.agent._obs_spec
        if self.agent.reward_norm is not None:
            self.agent.reward_norm.gamma = config.gamma
        self.agent._env_record, self.agent._inheritance, self.agent.names = envs.record, None, names
        self._total_envs = envs.num_envs * ranks.size
        self._unreported: list[Episode] = []
        self._mid_step = self._has_compiled = self._was_resumed = False
        self._in_unshared_callback = False  # the other ranks cannot join a save then

    @property
    def steps(self) -> int:
        """The steps taken so far, summed over all environments and processes."""
        return self._counters.steps

    @property
    def evaluations(self) -> list[tuple[int, float]]:
        """The step and the mean return of each evaluation."""
        return self._counters.evaluations

    @property
    def config(self) -> ConfigT:
        """The hyperparameters, as attributes: `trainer.config.gamma`."""
        return self._algorithm.config

    @config.setter
    def config(self, config: ConfigT) -> None:
        self._algorithm.config = config

    @property
    def mean_return(self) -> float:
        """The mean raw return of this process's last 100 whole episodes; NaN before the first."""
        return self._counters.mean_return

    @property
    def skipped_steps(self) -> int:
        """How many steps were left out because of a NaN, an infinity or a huge value."""
        return self._source.skipped_steps

    @property
    def info(self) -> Any:
        """The `info` of the last step: a batch's own, or a list with each single environment's."""
        return self._source.info()

    @property
    def rank(self) -> int:
        """This process's number among those that train together; 0 if it is alone."""
        return self._ranks.rank

    def has_just_passed(self, period: int) -> bool:
        """Whether the last step reached or passed a multiple of `period`. Always False for 0.

        Use it in a callback: with several environments, `steps` skips most numbers.
        """
        return period > 0 and self.steps % period < self._total_envs

    def learn(self: Self, steps: int | None = None) -> Self:
        """Train, and return the trainer. Several short calls give the same run as one long call.

        Ctrl-C, SIGTERM and SIGHUP finish the step, save to `out`, run any handler of yours, and
        then end the program.

        Args:
            steps: How many more steps to take, summed over all environments. By default all that
                remain until `total_timesteps`.
        """
        self._require_the_same_agent()
        if self._was_resumed and self._out is None and not self._callbacks:
            warnings.warn(
                "This run was resumed without out=, so learn() saves nothing. Give resume out=, or "
                "call torchnorm.save(trainer, path) afterwards.",
                UnsavedRunWarning,
                stacklevel=2,
            )
        self._was_resumed = False
        goal, counters, self._wants_to_stop = self._next_goal(steps), self._counters, False
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(deferred_signals())
            if (out := self._out) is not None:
                self._ranks.on_first(lambda: stack.enter_context(out.locked()))
            stack.enter_context(self._randomness.forked())
            stack.enter_context(torch.inference_mode(False))  # which also enables gradients
            if self._mid_step:
                self._restart_episodes("The last step failed")
            self._start_callbacks(stack, goal)
            self._save_to_out()  # an unwritable file fails before any training
            counters.goal = goal
            try:
                with self._algorithm.collecting():
                    reason = self._run(goal, signals)
            finally:
                counters.goal = min(goal, self.steps)
            self._report_episodes()
            self._save_to_out()
        is_over = self.steps >= self.config.total_timesteps
        if is_over and (cause := self._algorithm.why_nothing_was_learned()):
            warnings.warn(f"This run has learned nothing. {cause}", stacklevel=2)
        if number := reason % _STOP_REQUEST or max(signals, default=0):
            raise exit_for(number)
        return self

    def stop(self) -> None:
        """Make `learn` save and return after this step. Call it from a callback."""
        self._wants_to_stop = True

    def close(self) -> None:
        """Close the environments."""
        self._source.close()
        self._evaluator.close()

    def _run(self, goal: int, signals: list[int]) -> int:
        """Returns 0, or why it stopped early: a signal's number, `_STOP_REQUEST`, or their sum."""
        source, algorithm, ranks = self._source, self._algorithm, self._ranks
        config, reason, metrics = self.config, 0, None
        randomness, is_stock = self._randomness, self.agent._is_stock()
        self._cycle_start = self.steps, time.perf_counter()
        while self.steps < goal:
            # Ranks get a signal at different steps, and can agree only where they meet anyway.
            if ranks.size == 1 or metrics:
                wish = max(signals, default=0) + _STOP_REQUEST * self._wants_to_stop
                if reason := ranks.largest(wish):
                    break
            self._restart_if_disturbed()
            self._mid_step, metrics = True, None
            randomness.seed(self.steps)
            obs = source.observation()
            with randomness.for_networks(is_stock):
                action = algorithm.act(obs)
            step = source.step(action, algorithm.record)
            algorithm.count(step)
            if algorithm.compiles_steps and self._callbacks:
                step = cloned(step)  # which may keep it, while graphs write over their tensors
            self._recorder.record(step, source)
            self._counters.steps += self._total_envs
            if algorithm.is_due(self.steps):
                learned_steps = self.steps - algorithm.unlearned_steps()
                with randomness.for_networks(is_stock):
                    metrics = algorithm.update(learned_steps / config.total_timesteps)
            self._mid_step = False
            if self.has_just_passed(config.eval_every) and ranks.rank == 0:
                self._evaluate()
            if metrics or source.is_on_host():
                self._report_episodes()
            if metrics:
                self._notify("on_update", self._read_metrics(metrics))
            self._notify("on_step", step)
            if self.has_just_passed(config.checkpoint_every):
                self._save_to_out()
        return reason

    def _require_the_same_agent(self) -> None:
        if self.agent._obs_spec is not self._obs_spec:
            raise RuntimeError("The agent has been remapped. Give it to a new trainer.")
        if is_being_kept(self.agent.obs_norm):
            raise RuntimeError("Train and save the run outside keeping_outputs.")

    def _next_goal(self, steps: int | None) -> int:
        total, algorithm = self.config.total_timesteps, self._algorithm
        reached = self._counters.goal
        steps = None if steps is None else options.count_or_zero("steps", steps)
        if steps is not None and algorithm.anneals() and reached + steps > total:
            raise ValueError(
                f"The learning rate reaches 0 at total_timesteps={total}, and {steps} more steps "
                f"would end at {reached + steps}. Raise total_timesteps."
            )
        goal = max(total, reached) if steps is None else reached + steps
        if (needed := algorithm.steps_before_learning()) > max(goal, total):
            warnings.warn(
                f"This run is too short to learn anything: the first gradient step comes after "
                f"{needed} steps, and total_timesteps is {total}.",
                stacklevel=3,
            )
        return goal

    def _start_callbacks(self, stack: contextlib.ExitStack, goal: int) -> None:
        self._listeners = list(self._callbacks)
        if self._log_dir is not None and self.rank == 0:
            self._listeners.append(TensorBoard(self._log_dir, self._total_envs))
        if self._progress and self.rank == 0:
            self._listeners.append(ProgressBar(goal))
            if self.config.compile and not self._has_compiled:
                print(_COMPILING, file=sys.stderr)
        self._has_compiled = True
        for listener in self._listeners:
            listener.on_start(self)
            stack.callback(listener.on_end, self)

    def _notify(self, event: str, news: object) -> None:
        self._in_unshared_callback = (
            event in ("on_episodes", "on_evaluation") and self._ranks.size > 1
        )
        try:
            for listener in self._listeners:
                getattr(listener, event)(self, news)
        finally:
            self._in_unshared_callback = False

    def _report_episodes(self) -> None:
        self._collect_episodes()
        if self._unreported:
            episodes, self._unreported = self._unreported, []
            self._notify("on_episodes", episodes)

    def _read_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Reads them in one transfer, with a check for NaN weights, which discrete actions hide."""
        clipping = self._algorithm.clipping
        metrics = metrics | {
            f"{path}/{name}": figure
            for path, norm in outermost_normalizers(self.agent).items()
            for name, figure in norm._figures(None).items()
        }
        tensors = [weights_are_finite(self.agent), clipping.worst, *metrics.values()]
        is_finite, clipped_share, *values = torch.stack(
            [tensor.double() for tensor in tensors]
        ).tolist()
        if not is_finite:
            raise RuntimeError(f"The weights hold NaN or infinity. {DIVERGED}")
        clipping.warn_if(clipped_share)
        (steps, start), now = self._cycle_start, time.perf_counter()
        self._cycle_start = self.steps, now
        self._counters.extend_curve()
        return {
            **self._source.figures(),
            **dict(zip(metrics, values, strict=True)),
            **self._counters.metrics(),
            "charts/skipped_steps": self.skipped_steps,
            "charts/steps_per_second": (self.steps - steps) / (now - start),
        }

    def _evaluate(self) -> None:
        mean_return = self._evaluator.mean_return(self.agent, self.config.eval_episodes)
        self.evaluations.append((self.steps, mean_return))
        self._notify("on_evaluation", mean_return)

    def _save_to_out(self) -> None:
        if self._out is not None:
            self._save(self._out.path, to_out=True)

    def _collect_episodes(self) -> None:
        for episode in self._source.finished_episodes():
            self._counters.add(episode)
            if not isinstance(episode, CutEpisode):
                self._unreported.append(episode)

    def _restart_if_disturbed(self) -> None:
        if self._claim.is_disturbed:
            self._claim.is_disturbed = False
            if self.steps:
                self._restart_episodes("Something else has played in the training environment")

    def _restart_episodes(self, reason: str) -> None:
        self._collect_episodes()
        self._source.restart(self.steps)
        self._recorder.interrupt()
        self._algorithm.end_episodes(list(range(self.config.num_envs)))
        self._mid_step = False
        warnings.warn(f"{reason}, so all episodes start anew.", stacklevel=3)

    def _save(self, path: files.FilePath, to_out: bool = False) -> None:
        """Saves the run. All ranks must call it, and rank 0 writes the file."""
        self._require_the_same_agent()
        if self._mid_step:
            raise RuntimeError(
                "The trainer was stopped inside a step, so a file would not resume exactly. "
                "Resume the last checkpoint, or save trainer.agent alone."
            )
        if self._in_unshared_callback:
            raise RuntimeError("All ranks must save a run together: in on_step or on_update.")
        self._restart_if_disturbed()
        self._collect_episodes()
        if not weights_are_finite(self.agent):
            raise RuntimeError(f"The weights hold NaN or infinity. {DIVERGED}")
        everyone, out = self._ranks.gather(self._state.of_this_rank()), self._out
        write = functools.partial(self._state.write, everyone=everyone)

        def save() -> None:
            if out is not None and to_out:
                out.save(write, self.steps)
            elif out is not None and files.resolved(path) == out.path:
                out.claim(write(out.path), self.steps)
            else:
                write(Path(path))

        self._ranks.on_first(save)
