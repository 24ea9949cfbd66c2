"""The command that imports another library's agent."""

import os
from pathlib import Path

import torchnorm
from torchnorm import importers
from torchnorm.cli._terminal import File, say


def import_sb3(
    model: File, /, out: Path, stats: Path | None = None, overwrite: bool = False
) -> None:
    """Turn an SB3 model and its VecNormalize statistics into one file.

    Args:
        model: The .zip of a PPO, A2C or SAC model with an MlpPolicy.
        out: The file to write.
        stats: The file from VecNormalize.save.
        overwrite: Replace an existing file at --out.
    """
    if os.path.exists(out) and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another file, or pass --overwrite.")
    torchnorm.save(importers.agent_from_sb3(model, stats), out)
    say(f"Wrote {out}. Try it with: torchnorm eval {out} --env-id ID")
