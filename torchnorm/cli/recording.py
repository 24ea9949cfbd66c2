"""The command that gives any policy a probe, names and a step model."""

import json
from pathlib import Path

import torchnorm
from torchnorm import files
from torchnorm.cli.named_code import named_env, named_policy
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, require_free, say
from torchnorm.envs.making import opened


def record(
    file: File,
    /,
    *,
    out: Path,
    env_id: str | None = None,
    env_fn: str | None = None,
    env_kwargs: str | None = None,
    steps: int | None = None,
    names: Path | None = None,
    policy: str | None = None,
    overwrite: bool = False,
    opening: Opening = AS_IT_IS,
) -> None:
    """Play a policy in a simulator, and save it with all that verify and diagnose need.

    Args:
        file: An agent, an SB3 zip, a robot's checkpoint, an export, or a module with --policy.
        out: The file to write.
        env_id: By default the environment that the file records.
        env_fn: module:function that makes an environment of your own.
        env_kwargs: A JSON object of arguments for the environment.
        steps: How many to play with noise, for the step model. By default up to 2000 in each
            environment. For `diagnose`, give 5000 or more.
        names: A JSON file with the names of "observations" and "actions".
        policy: module:function that returns your module, or it and the part that acts.
        overwrite: Replace an existing file at --out.
    """
    require_free(out, overwrite)
    into, part = named_policy(policy)
    saved, given = opening.open(file, into), None
    if names is not None:
        with files.blaming(names), files.open_for_reading(names) as text:
            given = json.load(text)
    module, known = saved.module, saved.info.record
    with opened(named_env(env_id, env_fn, env_kwargs, known), known) as env:
        fit = True if steps is None else steps
        torchnorm.save(
            module, out, env=env, policy=part, names=given, step_model=fit, overwrite=overwrite
        )
    say(f"Wrote {out}. `torchnorm verify` checks it, and `torchnorm diagnose` a log.")
