"""The command that checks a robot's log."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import tyro

from torchnorm import files
from torchnorm.cli import plots
from torchnorm.cli.named_code import named_policy
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, exit_for, print_report, say
from torchnorm.diagnosis.checks import Acting, diagnose_log, reference_of
from torchnorm.files.tables import Table, read_log
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import vector_entries
from torchnorm.policy.base import norms_that_fit
from torchnorm.report import listing
from torchnorm.spaces import assemble, flat_name

_CLOCK = r"t|time.*|.*stamp.*"
_TIME = rf"|{_CLOCK}|step|index|frame|date.*"
_ACTION = r"act(?!ions/)"  # actions/... is the observation's term with the last action
_ENDED = r"ended|dones?|resets?|terminated|truncated"


class Recorded(NamedTuple):
    observations: Any
    actions: np.ndarray | None
    ended: np.ndarray | None
    times: np.ndarray | None


def diagnose(
    file: File,
    log: Annotated[Path, tyro.conf.arg(metavar="LOG")],
    /,
    *,
    policy: str | None = None,
    plot: Path | None = None,
    strict: bool = False,
    json: bool = False,
    opening: Opening = AS_IT_IS,
) -> None:
    """Look for swapped joints, wrong units and dead sensors in a robot's log.

    The exit status is 0 if nothing was found, 3 for a finding, 4 if nothing could be checked,
    and 1 for an error.

    Args:
        file: The policy: a torchnorm file, an exported one, or an SB3 zip.
        log: An .npz with observations, actions and ended. Or an .npy or CSV with a row per step.
        policy: module:function that returns your module, or it and the part that acts.
        plot: Draw into this PNG how well each feature fits, before and after the repair.
        strict: Exit with 4 if nothing was found, but something could not be checked.
        json: Print the findings as JSON, with the repair as indices and factors.
    """
    into, part = named_policy(policy)
    module, info, norms = reference_of(opening.open(file, into))
    info = dataclasses.replace(info, obs_spec=vector_entries(info.obs_spec))
    norms = norms_that_fit(norms, info.obs_spec)
    with files.blaming(log), files.open_for_reading(log) as opened:
        content = read_log(opened)
        recorded = (
            _from_table(content, info)
            if isinstance(content, Table)
            else _from_arrays(content, info)
        )
        del content  # which is as large as what was taken from it
        report = diagnose_log(info, norms, *recorded, Acting(module, part))
    print_report(report, json)
    if plot is not None and report.fits:
        plots.draw_fits(report.fits, plot)
    elif plot is not None:
        say("Nothing to plot: the log was not compared with a step model.")
    exit_for(report, strict or not report.passed)


def _from_arrays(arrays: dict[str, np.ndarray], info: PolicyInfo) -> Recorded:
    def first(*names: str) -> np.ndarray | None:
        return next((arrays[name] for name in names if name in arrays), None)

    keys = [flat_name(path) for path, _ in info.obs_spec.leaves()]
    if (joined := first("observations", "observation", "obs")) is not None:
        observations = _split(joined, info)
    elif all(key in arrays for key in keys):
        observations = assemble(info.obs_spec, (arrays[key] for key in keys))
    else:
        raise ValueError(f"it has no array named observations. It has {', '.join(arrays)[:200]}.")
    flags = [array for name, array in arrays.items() if re.fullmatch(_ENDED, name)]
    actions = first("actions", "action", "act")
    return Recorded(
        observations, actions, np.any(flags, axis=0) if flags else None, first("times", "time", "t")
    )


def _split(joined: np.ndarray, info: PolicyInfo) -> Any:
    ends = np.cumsum([leaf.size for _, leaf in info.obs_spec.leaves()])
    return assemble(info.obs_spec, iter(np.split(joined, ends[:-1], axis=-1)))


def _from_table(table: Table, info: PolicyInfo) -> Recorded:
    known = info.features
    names, given = [feature.name for feature in known.columns], known.actions
    actions = info.step_model.action_size if info.step_model else 0
    header = table.header or _assumed_header(table, len(names), actions)
    spelling = {name.casefold(): name for name in (*names, *given)}
    header = [
        name if name in (*names, *given) else spelling.get(name.casefold(), name) for name in header
    ]
    ended = [i for i, name in enumerate(header) if re.fullmatch(_ENDED, name, re.I)]
    if all(names) and set(names) & set(header):
        features = _by_name(names, header)
        bare = [name.removeprefix("action/") for name in header]
        others = [
            i
            for i, name in enumerate(header)
            if i not in features and re.match(_ACTION, name, re.I)
        ]
        motors = _by_name(given, bare) if set(given) & set(bare) else _in_order(others, header)
    else:
        rest = [
            i
            for i, name in enumerate(header)
            if i not in ended and not re.fullmatch(_TIME, name, re.I)
        ]
        motors = [i for i in rest if re.match(_ACTION, header[i], re.I)]
        if len(rest) - len(motors) != len(names):  # the header does not tell them apart
            motors = rest[len(names) :]
        features, motors = (
            _in_order([i for i in rest if i not in motors], header),
            _in_order(motors, header),
        )
        if table.header:
            used = (listing([header[i] for i in kind]) or "none" for kind in (features, motors))
            say("By their order, the columns of features are {}, and of actions {}.".format(*used))
    if len(features) != len(names) or (actions and len(motors) not in (0, actions)):
        raise ValueError(
            f"it has {len(features) + len(motors)} columns besides time and ended, and the policy "
            f"has {len(names)} features and {actions} actions."
        )
    if spoiled := {*features, *motors, *ended} & table.faults.keys():
        raise ValueError(table.faults[min(spoiled)])
    values = table.values
    clocks = (
        i
        for i, name in enumerate(header)
        if re.fullmatch(_CLOCK, name, re.I) and i not in {*table.faults, *features}
    )
    times = next((values[:, i].copy() for i in clocks), None)
    has_ended = np.asarray((values[:, ended] > 0).any(1)) if ended else None
    return Recorded(
        _split(values[:, features], info), values[:, motors] if motors else None, has_ended, times
    )


def _assumed_header(table: Table, features: int, actions: int) -> list[str]:
    """Spare columns are a rising time at the start, and flags at the end."""
    values, width = table.values, table.values.shape[1]
    header = ["value"] * width
    if width not in (features, features + actions):
        if 0 in table.faults or not (np.diff(values[:, 0]) <= 0).any():
            header[0] = "time"
        if header.count("value") > features + actions and np.isin(values[:, -1], (0, 1)).all():
            header[-1] = "ended"
    return header


def _by_name(names: list[str], header: list[str]) -> list[int]:
    for name in names:
        if header.count(name) != 1:
            raise ValueError(
                f"its header has {name!r} {header.count(name)} times, and needs it once."
            )
    columns = [header.index(name) for name in names]
    if columns != sorted(columns):
        say("The log's columns are in another order than the policy's, and are matched by name.")
    return columns


def _in_order(columns: list[int], header: list[str]) -> list[int]:
    """Such as obs_0 to obs_11, which may have been sorted as text."""
    matches = [re.fullmatch(r"(\D*)(\d+)\]?", header[i]) for i in columns]
    numbered = {int(match[2]): i for match, i in zip(matches, columns, strict=True) if match}
    is_one_series = len({match[1] for match in matches if match}) == 1 and len(numbered) == len(
        columns
    )
    return [numbered[n] for n in sorted(numbered)] if is_one_series else columns
