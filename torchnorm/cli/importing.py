"""The command that imports another library's agent."""

import os
from pathlib import Path
from typing import Literal

import torchnorm
from torchnorm import importers
from torchnorm.cli.terminal import File, say


def import_sb3(
    model: File,
    /,
    out: Path,
    stats: Path | None = None,
    overwrite: bool = False,
    *,
    channels: Literal["first", "last"] | None = None,
) -> None:
    """Turn an SB3 model and its VecNormalize statistics into one file.

    Args:
        model: The .zip of a PPO, A2C, SAC, TQC, TD3 or DDPG model.
        out: The file to write.
        stats: The file from VecNormalize.save.
        overwrite: Replace an existing file at --out.
        channels: Where the environment's images have them. By default as in --stats, or else last.
    """
    if os.path.exists(out) and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another file, or pass --overwrite.")
    torchnorm.save(importers.agent_from_sb3(model, stats, channels=channels), out)
    say(f"Wrote {out}. Try it with: torchnorm eval {out} --env-id ID")
