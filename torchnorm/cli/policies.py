"""The commands that evaluate or verify a saved policy."""

import json as json_format
import math
import sys
from typing import Any

from torchnorm.cli.named_code import named_env, named_policy
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, exit_for, print_report, say
from torchnorm.diagnosis.checks import diagnose_log
from torchnorm.envs import making
from torchnorm.envs.making import MakeEnv, new_or_same_env, opened
from torchnorm.envs.simulators import is_batched
from torchnorm.envs.source import Transition
from torchnorm.evaluation import evaluate_watched
from torchnorm.policy.base import Policy
from torchnorm.saving.saved_file import SavedFile
from torchnorm.spaces import Spec, map_entries
from torchnorm.verification.checks import (
    MAX_VALUES,
    MOST_ENVS,
    policy_of,
    verify_environment,
    verify_policy,
    verify_saved,
)

MOST_OBSERVATIONS = 4096


class _EvenSample(list[Any]):
    """Keeps every n-th observation, and doubles n whenever it is full."""

    def __init__(self, spec: Spec, capacity: int) -> None:
        self._spec = spec
        self._capacity, self._seen, self._keep_every = capacity, 0, 1

    def offer(self, step: Transition) -> None:
        if self._seen % self._keep_every == 0:
            self.append(
                map_entries(lambda x: x[:MOST_ENVS].to("cpu", copy=True), step.obs, self._spec)
            )
            if len(self) == self._capacity:
                self[:], self._keep_every = self[::2], 2 * self._keep_every
        self._seen += 1


def evaluate(
    file: File,
    /,
    env_id: str | None = None,
    env_fn: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    json: bool = False,
    *,
    env_kwargs: str | None = None,
    policy: str | None = None,
    sample: bool = False,
    opening: Opening = AS_IT_IS,
) -> None:
    """Play a saved policy, and say on stderr what has changed since it was saved.

    Args:
        file: An agent, an SB3 zip, a robot's checkpoint, an export, or a module with --policy.
        env_id: By default the environment that the file records.
        env_fn: module:function that makes an environment of your own.
        episodes: How many to play.
        seed: Episode i is reset with seed + i.
        json: Print {"returns": [...], "mean_return": ...}.
        env_kwargs: A JSON object of arguments for the environment.
        policy: module:function that returns your module, or it and the part that acts.
        sample: Sample the actions, as training does.
    """
    into, part = named_policy(policy)
    saved = opening.open(file, into)
    module, info = saved.module, saved.info
    named = named_env(env_id, env_fn, env_kwargs, info.record)
    make = named or making.factory_for(info.record)
    with opened(named, info.record) as env:
        acting = policy_of(saved, env, part)
        rows = MOST_ENVS if is_batched(env) else 1
        capacity = min(MOST_OBSERVATIONS, MAX_VALUES // (rows * acting.info.obs_spec.total_size))
        seen = _EvenSample(acting.info.obs_spec, max(64, capacity))
        result = evaluate_watched(module, env, episodes, seed, not sample, part, seen.offer)
        if json:
            *returns, mean = (
                None if math.isnan(r) else r for r in (*result.returns, result.mean_return)
            )
            print(json_format.dumps({"returns": returns, "mean_return": mean}))
        else:
            print(f"returns: {', '.join(f'{total:.1f}' for total in result.returns)}")
            print(f"mean return: {result.mean_return:.1f}")
        sys.stdout.flush()
        if info.probe is not None and (recorded := info.probe.recent_return) is not None:
            how = (
                "in training, with sampled actions"
                if info.probe.return_is_from_training
                else "when it was saved"
            )
            say(f"recorded return: {recorded:.1f} {how}; now {result.mean_return:.1f}")
        _say_what_the_probe_finds(saved, acting, env, make)
    for finding in diagnose_log(acting.info, acting.entry_norms(), seen, None, None).findings:
        say(f"diagnosis: {finding.message}")


def _say_what_the_probe_finds(saved: SavedFile, policy: Policy, env: Any, make: MakeEnv) -> None:
    if (probe := saved.info.probe) is None:
        return
    try:
        report = verify_policy(saved, policy)
        # A batch is costly to make, and is not replayed. A single one may remember its episodes.
        can_replay = probe.trace.can_be_replayed and not is_batched(env)
        with new_or_same_env(make if can_replay else None, env) as fresh:
            answer = verify_environment(saved, policy, fresh, make)
    except Exception as error:  # the evaluation stands, and so does its exit status
        say(f"verify: not checked: {error}")
        return
    for line in (report + answer).lines():
        say(f"verify: {line}")


def verify(
    file: File,
    /,
    *,
    env_id: str | None = None,
    env_fn: str | None = None,
    env_kwargs: str | None = None,
    policy: str | None = None,
    strict: bool = False,
    json: bool = False,
    opening: Opening = AS_IT_IS,
) -> None:
    """Check that the policy and the environment do what the file recorded.

    The exit status is 0 if nothing was found, 3 for a finding, and 1 for an error.

    Args:
        file: A file from `train`, `record` or `torchnorm.save`, or an SB3 zip.
        env_id: By default the environment that the file records.
        env_fn: module:function that makes an environment of your own.
        env_kwargs: A JSON object of arguments for the environment.
        policy: module:function that returns your module, or it and the part that acts.
        strict: Exit with 4 if nothing was found, but something could not be checked.
        json: Print {"ok": ..., "findings": [...], "passed": [...], "unchecked": [...]}.
    """
    into, part = named_policy(policy)
    saved = opening.open(file, into, needs_probe=True)
    report = verify_saved(saved, named_env(env_id, env_fn, env_kwargs, saved.info.record), part)
    print_report(report, json)
    exit_for(report, strict)
