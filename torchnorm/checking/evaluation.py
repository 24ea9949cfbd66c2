"""Runs a policy on an environment, without changing the policy."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torchnorm import options
from torchnorm.agents.base import Agent
from torchnorm.checking.actors import Act, Actor, Performance, actor_in, own_randomness
from torchnorm.checking.playing import Moment, play
from torchnorm.envs.making import opened
from torchnorm.envs.names import names_in, other_order
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.simulators import simulator_of
from torchnorm.envs.source import CutEpisode, Episode
from torchnorm.envs.stack import is_a
from torchnorm.saving import module_of

SUSPICIOUS_LENGTH = 50_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played."""

    returns: list[float]
    """The sum of each episode's rewards, neither scaled nor discounted. It is NaN for an episode
    that a NaN or infinite action or reward has cut off, since half a sum could flatter a policy.
    """
    lengths: list[int]
    """The number of steps in each episode."""

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)


def evaluate(
    agent: Any,
    env: Any,
    episodes: int = 10,
    seed: int = 0,
    *,
    deterministic: bool = True,
    policy: Act | None = None,
) -> Evaluation:
    """Play some episodes, and return their `returns`, `lengths` and `mean_return`.

    The policy is in eval mode meanwhile, and its normalizers do not learn. If it has a `reset()`,
    that is called when an episode starts.

    Args:
        agent: A torchnorm agent, an SB3 model, or the file of either. Or a module, which gets a
            batch of tensors and returns actions, a Distribution, or logits for a Discrete space. Or
            a function from an observation to an action.
        env: An id, an environment, or a function that makes one. There is a warning if it differs
            from the one that a torchnorm agent was trained on.
        episodes: How many to play. In a batch, the environments share them evenly.
        seed: Episode i is reset with `seed + i`. A batch is reset once, with `seed`.
        deterministic: If false, actions are sampled, with noise that `seed` decides.
        policy: The method or submodule that acts, if that is not the module's `forward`.
    """
    return evaluate_watched(agent, env, episodes, seed, deterministic, policy, lambda moment: None)


def evaluate_watched(
    agent: Any,
    env: Any,
    episodes: int,
    seed: int,
    deterministic: bool,
    policy: Act | None,
    watch: Callable[[Moment], None],
) -> Evaluation:
    """`evaluate`, which shows all that happens to `watch`."""
    episodes, seed = options.count("episodes", episodes), options.count_or_zero("seed", seed)
    if env is None:
        raise TypeError("evaluate needs an environment, its id, or a function that makes one.")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(opened(env))
        deterministic, agent = options.flag("deterministic", deterministic), module_of(agent)
        samples_by_itself = policy is None and is_a(agent, "LivePolicy")
        if samples_by_itself:
            from torchnorm.importers.sb3.live import Predictions

            policy = Predictions(agent, deterministic, env)
        actor = actor_in(env, agent, policy)
        _warn_about_mismatches(actor, env)
        cleanup.enter_context(actor.without_learning())
        if not deterministic:
            cleanup.enter_context(own_randomness(actor.device, seed))
        player = Performance(actor, deterministic or samples_by_itself)
        moments = play(env, player, itertools.count(seed))
        simulator = simulator_of(env)
        played = _first_episodes(moments, episodes, simulator.num_envs if simulator else 1, watch)
    if cut := [i for i, episode in enumerate(played) if isinstance(episode, CutEpisode)]:
        which = f"Episode {cut[0]}" if simulator else f"The episode with seed {seed + cut[0]}"
        warnings.warn(
            f"{which} ended early: a reward, an observation or an action was NaN or infinite. "
            f"That happened in {len(cut)} of {episodes}, whose returns are given as NaN.",
            RuntimeWarning,
            stacklevel=3,
        )
    returns = [math.nan if i in cut else one.total_reward for i, one in enumerate(played)]
    return Evaluation(returns, [one.length for one in played])


def _warn_about_mismatches(actor: Actor, env: Any) -> None:
    trained_on = actor.module.env_record if isinstance(actor.module, Agent) else None
    if trained_on is not None and (complaint := difference(trained_on, record_of(env))):
        warnings.warn(complaint, stacklevel=4)
    if isinstance(actor.module, Agent):
        found = names_in(env, actor.obs_spec, actor.action_spec)
        if complaint := other_order(actor.module.names, found, actor.obs_spec):
            warnings.warn(complaint, stacklevel=4)
    if any(not norm.running_count.any() for norm in actor.obs_norms()):
        warnings.warn(
            "The agent's observation statistics have seen no data, so it does not normalize. "
            "If it was trained, they were lost on the way: see Troubleshooting in the manual.",
            stacklevel=4,
        )


def _first_episodes(
    moments: Iterator[Moment], episodes: int, envs: int, watch: Callable[[Moment], None]
) -> list[Episode]:
    """Each environment plays a fixed share. Taking the first to end would favour short ones."""
    played: dict[int, Episode] = {}
    next_episode = list(range(envs))  # environment i plays the episodes i, i + envs, ...
    steps_without_an_end = 0
    while len(played) < episodes:
        watch(moment := next(moments))
        steps_without_an_end += moment.action is not None
        for episode in moment.episodes:
            if next_episode[episode.env] < episodes:
                played[next_episode[episode.env]], steps_without_an_end = episode, 0
                next_episode[episode.env] += envs
        if steps_without_an_end == SUSPICIOUS_LENGTH:
            message = f"An episode is past {SUSPICIOUS_LENGTH} steps. Does it lack a TimeLimit?"
            warnings.warn(message, stacklevel=4)
    return [played[i] for i in range(episodes)]
