"""The one loop in which a policy plays: to be evaluated, recorded or sampled."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.batch import BatchSource
from torchnorm.envs.episodes import EpisodeSource
from torchnorm.envs.simulators import simulator_of, spaces_of
from torchnorm.envs.source import (
    PLACEHOLDER_RADIUS,
    Playable,
    Transition,
    action_array,
    seed_for,
    take_over,
)
from torchnorm.envs.stack import normalized_by, normalizing_layers
from torchnorm.normalizers.base import is_blank
from torchnorm.policy.base import Decision, Policy
from torchnorm.policy.conversion import is_behind_its_wrapper
from torchnorm.spaces import Spec, assemble, pick


def require_playable(policy: Policy, env: object) -> None:
    """Raises unless the policy can act in `env`, and then takes that from any trainer."""
    require_statistics_once(policy, env)
    policy.require_fit(*spaces_of(env))
    take_over(env)


def require_statistics_once(policy: Policy, env: object) -> None:
    """Raises unless the observations get the statistics of training, and get them only once."""
    wrappers, name = normalizing_layers(env, "observations"), normalized_by(env, "observations")
    if wrappers and policy.takes_raw_values:
        raise ValueError(
            f"The environment already normalizes its observations ({name}), and the policy has "
            "statistics of its own. If it applies them itself, take the wrapper away. Otherwise "
            "give the wrapper the policy's ObsNorm, as norm=."
        )
    if policy.info.is_behind_wrapper:
        if not is_behind_its_wrapper(policy.module, env):
            raise ValueError(
                "The policy was saved behind a wrapper that applied its ObsNorm. Give it the "
                "environment in NormalizeObservation(env, norm=...) again."
            )
    elif any(map(_has_seen_no_data, wrappers)):
        raise ValueError(
            f"The environment's {name} has seen no data, and statistics cannot be learned again. "
            "Load those of training into it, and give that very environment."
        )
    elif policy.missing_statistics and not wrappers:
        raise ValueError(f"{policy.missing_statistics} Or give an environment that normalizes so.")


def _has_seen_no_data(wrapper: object) -> bool:
    if (norm := vars(wrapper).get("_obs_norm")) is not None:
        return is_blank(getattr(wrapper, "obs_norm", norm))  # which takes over assigned values
    found = vars(wrapper).get("obs_rms")
    entries = found.values() if isinstance(found, dict) else [found] if found else []
    return bool(entries) and all(not np.any(x.mean) and np.all(x.var == 1) for x in entries)


def source_for(
    env: object, policy: Policy, seeds: Iterable[int] | None = None, keeps_values: bool = True
) -> Playable:
    """Gives a source in which each episode takes a seed. A batch takes only the first.

    Without `keeps_values`, a single environment's transitions hold only their flags.
    """
    seeds = (seed_for(0, 0, episode) for episode in itertools.count()) if seeds is None else seeds
    obs_spec, action_spec = policy.info.obs_spec, policy.info.action_spec
    if simulator := simulator_of(env):
        return BatchSource(simulator, obs_spec, action_spec, policy.device, next(iter(seeds)))
    return EpisodeSource(env, obs_spec if keeps_values else None, action_spec, seeds)


def play(
    source: Playable, policy: Policy, noise_levels: Iterator[float] | None = None
) -> Iterator[Transition]:
    """Yields steps without end. An episode is cut off at an action or reward that is not finite.

    `noise_levels` has one for each step, as a share of half an action's range. A step model needs
    actions that do not follow from the observation, and some stumbles.
    """
    state, spec = None, policy.info.action_spec
    noise = None if noise_levels is None else _Noise(spec, noise_levels)
    while True:
        obs = source.observation()
        decision = policy.act(obs, state, source.starts())
        actions, state = decision.actions, decision.state
        if noise is not None:
            actions = noise.added_to(actions)
        yield source.step(actions, is_sound=_are_sound(decision, spec))


class Steps(NamedTuple):
    """One environment after the other, each in time order."""

    observations: object
    actions: Tensor
    ended: Tensor  # the next row does not follow from this one


def steps_in(transitions: Iterable[Transition], spec: Spec, envs: int) -> Steps:
    """Collects the steps of the first `envs` environments, with the entries that `spec` has."""
    rows = []
    for step in transitions:
        entries = (pick(step.obs, path) for path, _ in spec.leaves())
        columns = step.action, step.ended, *entries
        rows.append([column[:envs].clone() for column in columns])
    actions, ended, *observations = (
        torch.stack(column, 1).cpu() for column in zip(*rows, strict=True)
    )
    ended[:, -1] = True
    joined = assemble(spec, (entry.flatten(0, 1) for entry in observations))
    return Steps(joined, actions.double().reshape(ended.numel(), -1), ended.flatten())


def _are_sound(decision: Decision, spec: Spec) -> Tensor | bool:
    """Flags the rows whose actions are finite, and hide no NaN among their scores."""
    actions, scores, _ = decision
    if isinstance(actions, list):
        is_hidden = scores is not None and bool(scores.isnan().any())
        return not is_hidden and (spec.kind != "Box" or bool(np.isfinite(actions[0]).all()))
    sound: Tensor = actions.reshape(len(actions), -1).isfinite().all(1)
    return sound if scores is None else sound & ~scores.reshape(len(actions), -1).isnan().any(1)


class _Noise:
    """Disturbs actions within their space, in the same way in every run."""

    def __init__(self, spec: Spec, levels: Iterator[float]) -> None:
        self._spec, self._levels, self._random = spec, levels, np.random.default_rng(0)
        self._low, self._high = spec.bounds()
        radius = (self._high - self._low) / 2
        self._radius = np.where(radius < PLACEHOLDER_RADIUS, radius, 1)

    def added_to(self, actions: Tensor | list[object]) -> Tensor | list[object]:
        spec, level, random = self._spec, next(self._levels), self._random
        values = action_array(actions, spec) if isinstance(actions, Tensor) else np.asarray(actions)
        if spec.kind == "Box":
            noisy = random.normal(values, level * self._radius).clip(self._low, self._high)
        else:
            drawn = random.integers(self._low, self._high + 1, values.shape)
            noisy = np.where(random.random(values.shape) < level, drawn, values)
        noisy = noisy.astype(spec.dtype)
        return torch.from_numpy(noisy).to(actions) if isinstance(actions, Tensor) else list(noisy)
