"""The command that imports another library's agent or statistics."""

import inspect
from pathlib import Path
from typing import Any, Literal

import torchnorm
from torchnorm.cli.terminal import File, require_free, say
from torchnorm.importers.survey import any_statistics
from torchnorm.saving.readers import open_file


def import_file(
    file: File,
    /,
    *,
    out: Path,
    stats: Path | None = None,
    without_stats: bool = False,
    config: Path | None = None,
    activation: str | None = None,
    group_sizes: dict[str, int] | None = None,
    prefix: str | None = None,
    channels: Literal["first", "last"] | None = None,
    overwrite: bool = False,
) -> None:
    """Turn another library's model into an agent, or its statistics into normalizers.

    Args:
        file: An SB3 zip, a checkpoint of rsl_rl, skrl or rl_games, or any file with statistics.
        out: The file to write.
        stats: For an SB3 zip: the file from VecNormalize.save.
        without_stats: For an SB3 zip that records a VecNormalize which left observations alone.
        config: For a checkpoint: the run's YAML, if that is not found beside it.
        activation: For a checkpoint of rsl_rl without a config: its activation, such as elu.
        group_sizes: For a network that takes several groups: each one's name and size.
        prefix: Take only the statistics under this name. `inspect` lists them.
        channels: For an SB3 zip: where the environment's images have them.
        overwrite: Replace an existing file at --out.
    """
    if stats is not None and without_stats:
        raise ValueError("Give either --stats or --without-stats.")
    importer = open_file(file).importer(only_statistics=prefix is not None)
    flags: dict[str, Any] = {
        "stats": False if without_stats else stats,
        "channels": channels,
        "config": config,
        "prefix": prefix,
    }
    flags |= {"activation": activation, "group_sizes": group_sizes}
    given = {name: value for name, value in flags.items() if value is not None}
    if surplus := given.keys() - inspect.signature(importer).parameters.keys():
        raise ValueError(f"--{min(surplus).replace('_', '-')} is not for a file of this kind.")
    require_free(out, overwrite)
    torchnorm.save(imported := importer(file, **given), out, overwrite=overwrite)
    if importer is not any_statistics:
        return say(f"Wrote {out}. Try it with: torchnorm eval {out} --env-id ID")
    say(f"Wrote {out}. It holds only statistics. Load it with into= this module: {imported}")
