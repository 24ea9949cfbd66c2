"""Runs a policy on an environment, without changing the policy."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import warnings

from torchnorm import options
from torchnorm.envs.making import opened
from torchnorm.envs.names import names_in
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.source import CutEpisode, Episode, Listener, Playable
from torchnorm.features import other_order
from torchnorm.generators import own_randomness
from torchnorm.policy.base import Policy
from torchnorm.policy.conversion import as_policy
from torchnorm.policy.playing import play, require_playable, source_for
from torchnorm.policy.users_code import Act
from torchnorm.saving.loading import module_of
from torchnorm.warning_classes import BlankStatisticsWarning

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
    agent: object,
    env: object,
    episodes: int = 10,
    seed: int = 0,
    *,
    deterministic: bool = True,
    policy: Act | None = None,
) -> Evaluation:
    """Play some episodes, and return their `returns`, `lengths` and `mean_return`.

    The policy is in eval mode meanwhile, and if it has a `reset()`, that is called when an episode
    starts. No normalizer learns, also not in a wrapper, and all random generators stay as they
    were. Reset `env` before you step it again.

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
    return evaluate_watched(agent, env, episodes, seed, deterministic, policy, None)


def evaluate_watched(
    agent: object,
    env: object,
    episodes: int,
    seed: int,
    deterministic: bool,
    part: Act | None,
    watch: Listener | None,
) -> Evaluation:
    """Evaluates, and shows each step to `watch`."""
    episodes, seed = options.count("episodes", episodes), options.count_or_zero("seed", seed)
    if env is None:
        raise TypeError("evaluate needs an environment, its id, or a function that makes one.")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(opened(env))
        deterministic = options.flag("deterministic", deterministic)
        policy = as_policy(
            module_of(agent), part, env=env, deterministic=deterministic, uses_masks=True
        )
        require_playable(policy, env)
        _warn_about_mismatches(policy, env)
        cleanup.enter_context(policy.without_learning())
        if not deterministic:
            cleanup.enter_context(own_randomness(seed))
        source = source_for(env, policy, itertools.count(seed), keeps_values=watch is not None)
        played = _first_episodes(source, policy, episodes, watch)
    if cut := [i for i, episode in enumerate(played) if isinstance(episode, CutEpisode)]:
        which = (
            f"The episode with seed {seed + cut[0]}" if source.has_seeds else f"Episode {cut[0]}"
        )
        warnings.warn(
            f"{which} ended early: a reward, an observation or an action was NaN or infinite. "
            f"That happened in {len(cut)} of {episodes}, whose returns are given as NaN.",
            RuntimeWarning,
            stacklevel=3,
        )
    returns = [math.nan if i in cut else one.total_reward for i, one in enumerate(played)]
    return Evaluation(returns, [one.length for one in played])


def _warn_about_mismatches(policy: Policy, env: object) -> None:
    info = policy.info
    if info.record is not None and (complaint := difference(info.record, record_of(env))):
        warnings.warn(complaint, stacklevel=4)
    found = info.names and names_in(env, info.obs_spec, info.action_spec)
    if complaint := other_order(info.names, found, info.obs_spec):
        warnings.warn(complaint, stacklevel=4)
    if any(not norm.running_count.any() for norm in policy.obs_norms()):
        warnings.warn(
            "The agent's observation statistics have seen no data, so it does not normalize. "
            "If it was trained, they were lost on the way: see Troubleshooting in the manual.",
            BlankStatisticsWarning,
            stacklevel=4,
        )


def _first_episodes(
    source: Playable, policy: Policy, episodes: int, watch: Listener | None
) -> list[Episode]:
    """Plays a fixed share in each environment. Taking the first to end would favour short ones."""
    played: dict[int, Episode] = {}
    steps, envs = play(source, policy), source.num_envs
    next_episode = list(range(envs))  # environment i plays the episodes i, i + envs, ...
    steps_without_an_end = 0
    while len(played) < episodes:
        step = next(steps)
        if policy.has_memory_without_reset:
            raise TypeError(
                "The policy keeps a state, which would last from one episode into the next. Give "
                "the outermost module a reset() that clears it."
            )
        if watch is not None:
            watch(step)
        steps_without_an_end += 1
        for episode in source.finished_episodes():
            if next_episode[episode.env] < episodes:
                played[next_episode[episode.env]], steps_without_an_end = episode, 0
                next_episode[episode.env] += envs
        if steps_without_an_end == SUSPICIOUS_LENGTH:
            message = f"An episode is past {SUSPICIOUS_LENGTH} steps. Does it lack a TimeLimit?"
            warnings.warn(message, stacklevel=4)
    return [played[i] for i in range(episodes)]
