"""Checks a loaded policy and an environment against the probe in a file."""

import contextlib
from typing import Any

from torch import nn

from torchnorm import files
from torchnorm.acting import Act, Actor, actor_for, is_env_maker, opened, own_randomness
from torchnorm.envs import making, protocols
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.stack import normalized_by
from torchnorm.saving import Saved, read_saved
from torchnorm.verify._actions import check_actions
from torchnorm.verify._columns import already_normalized
from torchnorm.verify._environment import check_environment
from torchnorm.verify._report import Finding, Report
from torchnorm.verify._statistics import check_statistics, diagnosis

__all__ = ["check_environment", "diagnosis", "verify"]

_NO_PROBE = "the file has no probe. torchnorm.save(agent, path, env=env) makes one"


def verify(
    path: files.FilePath,
    env: Any = None,
    *,
    into: nn.Module | None = None,
    policy: Act | None = None,
) -> Report:
    """Check that a saved policy and its environment still behave as they did when it was saved.

    A trainer's file, or one from `save(..., env=)`, holds a few recorded steps. The loaded policy
    must give the recorded actions for them, and the environment the recorded observations. It
    returns a report with `ok`, `findings`, `passed` and `unchecked`.

    Args:
        path: A file from `torchnorm.save` or from a trainer.
        env: An id, an environment, or a function that makes one. It is reset and stepped. By
            default the environment that the file names is made.
        into: A module to load the file into. It is needed for a module of your own, and for a
            subclassed or modified agent.
        policy: What acts, if that is not the module's `forward`. It gets a batch of tensors.
    """
    return verify_saved(read_saved(path, into, needs_module=policy is None), env, policy)


def verify_saved(saved: Saved, env: Any, policy: Act | None) -> Report:
    with contextlib.ExitStack() as cleanup:
        made, why_not = None, ""
        if env is not None:
            made = cleanup.enter_context(opened(env))
        else:
            try:
                env = making.factory_for(saved.record)
                made = cleanup.enter_context(opened(env))
                require_recorded(saved, made)
            except ValueError as error:
                made, why_not = None, str(error).replace("env_fn=", "env=")
        if made is None and saved.specs is None:
            return Report(unchecked=(f"The policy: {_NO_PROBE}.", f"The environment. {why_not}"))
        actor = actor_of(saved, made, policy)
        if made is None:
            return verify_policy(saved, actor) + Report(unchecked=(f"The environment. {why_not}",))
        report = verify_policy(saved, actor)
        answer = verify_environment(saved, actor, made, env if is_env_maker(env) else None)
        report += answer + _caveat(saved, made, answer)
        return report + check_statistics(actor, made) if answer.unchecked else report


def require_recorded(saved: Saved, env: Any) -> None:
    """Raises unless `env` is the file's. A file names wrappers, but cannot make them again."""
    if complaint := difference(saved.record, record_of(env)):
        raise ValueError(f"{complaint} Give the original with env_fn= or --env-fn.")


def actor_of(saved: Saved, env: Any, policy: Act | None) -> Actor:
    if env is not None:
        protocols.require_known(env)
    return actor_for(saved.module, policy, lambda: saved.specs or protocols.spaces_of(env))


def verify_policy(saved: Saved, actor: Actor) -> Report:
    if saved.probe is None:
        return Report(unchecked=(f"The policy: {_NO_PROBE}.",))
    return check_actions(saved.probe, actor)


def verify_environment(saved: Saved, actor: Actor, env: Any, recipe: Any) -> Report:
    """Replays the probe in `env`. `recipe`, if any, makes a new one for a second replay."""
    try:
        actor.require_fit(*protocols.spaces_of(env))
    except ValueError as error:
        return Report((Finding("different_spaces", str(error)),))
    if (saved.specs or actor.obs_norms()) and (wrapper := normalized_by(env, "observations")):
        return Report((already_normalized(f"it has {wrapper}"),))
    if saved.probe is None:
        reason = "the file has no probe"
    elif protocols.is_batched(env) or not saved.probe.trace.can_be_replayed:
        reason = "a batch cannot be replayed"
    else:
        with own_randomness(actor.device):
            report = check_environment(saved.probe.trace, actor, env, recipe)
        if report is not None:
            return report
        reason = "it does not repeat itself from a seed"
    return Report(unchecked=(f"The environment, step by step: {reason}.",))


def _caveat(saved: Saved, env: Any, answer: Report) -> Report:
    """Notes a changed argument or wrapper, whose effect may come after the recorded steps."""
    if answer.ok and (complaint := difference(saved.record, record_of(env))):
        return Report(unchecked=(f"What the probe does not reach. {complaint}",))
    return Report()
