"""The command that fits an agent to an environment with other features."""

from pathlib import Path

import torchnorm
from torchnorm.agents.base import Agent
from torchnorm.cli.named_code import named_env
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, require_free, say
from torchnorm.envs.making import opened
from torchnorm.envs.names import names_of
from torchnorm.features import name_pairs
from torchnorm.spaces import entry_text


def remap(
    file: File,
    /,
    *,
    out: Path,
    env_id: str | None = None,
    env_fn: str | None = None,
    env_kwargs: str | None = None,
    overwrite: bool = False,
    opening: Opening = AS_IT_IS,
) -> None:
    """Give an agent the features of another environment, by their names.

    Args:
        file: An agent or a robot's checkpoint, whose features have names.
        out: The file to write.
        env_id: The new environment, of mjlab or Isaac Lab.
        env_fn: module:function that makes the new environment.
        env_kwargs: A JSON object of arguments for the environment.
        overwrite: Replace an existing file at --out.
    """
    require_free(out, overwrite)
    if (make := named_env(env_id, env_fn, env_kwargs)) is None:
        raise ValueError("Give the new environment with --env-fn or --env-id.")
    agent = opening.open(file).load()
    if not isinstance(agent, Agent):
        raise ValueError("Only an agent or a checkpoint can be remapped, and not an export.")
    if not (agent.names or {}).get("observations"):
        raise ValueError(
            "The file has no names of features. In Python, set agent.names = "
            "torchnorm.names_of(old_env), or give torchnorm.remap indices."
        )
    with opened(make) as env:
        pairs = name_pairs(agent.names, names_of(env), agent._obs_spec)
        entries = {path: pair for path, pair in pairs.items() if path is not None}
        if not entries:
            raise ValueError(
                "The environment gives no names for the agent's entries. Only those of mjlab and "
                "Isaac Lab have names; for others, use torchnorm.remap in Python."
            )
        sources = {path: new for path, (_, new) in entries.items()}
        torchnorm.remap(agent, sources.get((), sources))
        torchnorm.save(agent, out, env=env, overwrite=overwrite)
    for path, (old, new) in entries.items():
        kept = len(set(old) & set(new))
        counts = f"{kept} kept, {len(new) - kept} new, {len(old) - kept} dropped"
        say(f"{entry_text(path)}: {counts}.")
    say(f"Wrote {out}, with a probe from the new environment.")
