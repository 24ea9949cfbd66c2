"""The commands that import another library's agent or statistics."""

import os
from pathlib import Path
from typing import Literal

import torchnorm
from torchnorm import files, importers
from torchnorm.cli.terminal import File, say
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.survey import any_statistics


def import_file(
    file: File,
    /,
    *,
    out: Path,
    stats: Path | None = None,
    prefix: str | None = None,
    channels: Literal["first", "last"] | None = None,
    overwrite: bool = False,
) -> None:
    """Turn another library's model into an agent, or its statistics into normalizers.

    Args:
        file: An SB3 zip, the statistics of SB3 or gymnasium, or a checkpoint that holds some.
        out: The file to write.
        stats: For an SB3 zip: the file from VecNormalize.save.
        prefix: For a checkpoint: which normalizer, if not the actor's. `inspect` lists them.
        channels: For an SB3 zip: where the environment's images have them.
        overwrite: Replace an existing file at --out.
    """
    with files.blaming(file), files.open_for_reading(file) as opened:
        is_model = kind_of(opened) is Kind.SB3_MODEL
    if is_model and prefix is None:
        return import_sb3(file, out, stats, overwrite, channels=channels)
    if is_model or stats or channels:
        raise ValueError("--stats and --channels are only for an SB3 zip, and --prefix is not.")
    _require_free(out, overwrite)
    torchnorm.save(statistics := any_statistics(file, prefix), out)
    say(f"Wrote {out}. It holds only statistics. Load it with into= this module: {statistics}")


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
    _require_free(out, overwrite)
    torchnorm.save(importers.agent_from_sb3(model, stats, channels=channels), out)
    say(f"Wrote {out}. Try it with: torchnorm eval {out} --env-id ID")


def _require_free(out: Path, overwrite: bool) -> None:
    if os.path.exists(out) and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another file, or pass --overwrite.")
