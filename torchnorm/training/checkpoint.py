"""What a run's file holds: how each part is saved, and how it is put back."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchnorm import files
from torchnorm.agents.base import Agent, agent_content
from torchnorm.envs.record import record_of
from torchnorm.envs.serial import SerialSource
from torchnorm.envs.source import DIVERGED
from torchnorm.files import archive
from torchnorm.files.bulk import Stored
from torchnorm.info.probe import Trace
from torchnorm.info.step_model import step_model_section
from torchnorm.policy.conversion import as_policy
from torchnorm.policy.recording import probe_sections
from torchnorm.verification.comparison import check_environment

if TYPE_CHECKING:
    from torchnorm.training.trainer import Trainer


def save_run(trainer: Trainer, path: files.FilePath, to_out: bool) -> None:
    """All ranks must call it, and rank 0 writes the file."""
    if not weights_are_finite(trainer.agent):
        raise RuntimeError(f"The weights hold NaN or infinity. {DIVERGED}")
    everyone, out = trainer.parts.ranks.gather(_own_state(trainer)), trainer.parts.out

    def write(target: Path) -> str:
        run = {**_shared_state(trainer), "ranks": [state for state, _ in everyone]}
        large = {f"{i}/{k}": v for i, (_, rows) in enumerate(everyone) for k, v in rows.items()}
        return archive.write(target, {**agent_sections(trainer), "trainer": run}, large)

    def save() -> None:
        if out is not None and to_out:
            out.save(write, trainer.steps)
        elif out is not None and files.resolved(path) == out.path:
            out.claim(write(out.path), trainer.steps)
        else:
            write(Path(path))

    trainer.parts.ranks.on_first(save)


def weights_are_finite(agent: Agent) -> Tensor:
    return torch.stack([weight.isfinite().all() for weight in agent.parameters()]).all()


def agent_sections(trainer: Trainer) -> dict[str, Any]:
    """The agent and its probe, for a file."""
    sections = {"agent": agent_content(trainer.agent)}
    sections |= step_model_section(trainer.agent.step_model)
    if (trace := trainer.parts.recorder.trace()) is not None:
        try:
            sections |= probe_sections(trace, as_policy(trainer.agent), trainer.mean_return, True)
        except Exception as error:  # training never calls a subclass's own forward
            warnings.warn(f"The file gets no probe: agent(obs) raised {error!r}.", stacklevel=2)
    return sections


def _shared_state(trainer: Trainer) -> dict[str, object]:
    parts, envs = trainer.parts, trainer.parts.envs
    # Some environments change the attributes by which they are recognized as they run.
    is_at_hand = envs.simulator is None or not envs.simulator.has_workers
    return {
        "algorithm": parts.algorithm.NAME,
        "config": vars(trainer.config),
        "steps": trainer.steps,
        **parts.counters.shared_state(trainer.steps),
        "evaluations": trainer.evaluations,
        "device": parts.algorithm.device.type,
        "log_dir": parts.log_dir and str(parts.log_dir),
        "environment": record_of(envs.members[0]) if is_at_hand else None,
        "recorder": parts.recorder.phase,
        "learner": parts.algorithm.state_dict(),
    }


def _own_state(trainer: Trainer) -> tuple[dict[str, object], dict[str, Tensor]]:
    """What differs from rank to rank, and the columns of its stored transitions."""
    parts = trainer.parts
    columns, position = parts.algorithm.saved_transitions()
    state: dict[str, object] = {
        "source": parts.source.state_dict(),
        "rewards": parts.algorithm.rewards.state_dict(),
        **parts.counters.own_state(),
        "skipped_steps": trainer.skipped_steps,
        "position": position,
    }
    if parts.ranks.size > 1:  # a pickled CUDA tensor would arrive on its own rank's GPU
        columns = {name: column.to("cpu", copy=True) for name, column in columns.items()}
    return state, columns


def restore_run(trainer: Trainer, content: dict[str, Any], trace: Trace | None) -> list[str]:
    """Puts all but the agent into a new trainer. Returns why the run is not exact, if it is not."""
    return [*_restore_state(trainer, content, trace), *_changed_arithmetic(trainer, content)]


def _restore_state(trainer: Trainer, content: dict[str, Any], trace: Trace | None) -> Iterator[str]:
    """Yields what could not be restored, as the functions below do."""
    saved, parts = content["trainer"], trainer.parts
    then = len(saved["ranks"]), saved["config"]["num_envs"]
    now = parts.ranks.size, trainer.config.num_envs
    rank = trainer.rank % len(saved["ranks"])
    own, prefix = saved["ranks"][rank], f"{rank}/"
    trainer.steps, trainer.evaluations = saved["steps"], list(saved["evaluations"])
    parts.counters.load_state(saved, own)
    parts.source.skipped_steps = own["skipped_steps"]
    parts.recorder.restore(trace, saved.get("recorder"))
    parts.algorithm.load_state_dict(saved["learner"])
    has_replay = parts.algorithm.HAS_REPLAY
    if has_replay or then == now:
        columns = {
            name.removeprefix(prefix): column
            for name, column in content["bulk"].items()
            if name.startswith(prefix)
        }
        yield from _restore_transitions(trainer, columns, own)
    if then == now:
        yield from _restore_episodes(trainer, own, trace)
    else:
        parts.source.restart(trainer.steps)
        parts.recorder.interrupt()
        yield (
            f"It had {then[0]} process(es) with {then[1]} environment(s) each, and now has "
            f"{now[0]} with {now[1]}, so new episodes start."
            + ("" if has_replay else " The unfinished rollout is dropped.")
            + _what_is_kept(own["source"])
        )
    if parts.envs.simulator is not None and own["source"]:
        parts.envs.simulator.restore_lasting_state(own["source"].get("lasting", {}))


def _what_is_kept(saved: dict[str, Any] | None) -> str:
    """Of a simulator whose episodes are lost."""
    if saved and saved.get("lasting"):
        return (
            " The simulator's step counter, which drives curricula, goes on. All its other state, "
            "such as the level of each environment's terrain, starts anew."
        )
    has_own_state = saved and (saved.get("own_state") or any(saved.get("own_states", ())))
    return " What the environment's state_dict() gave is dropped." if has_own_state else ""


def _restore_transitions(
    trainer: Trainer, columns: Mapping[str, Tensor | Stored], own: dict[str, Any]
) -> Iterator[str]:
    algorithm = trainer.parts.algorithm
    if columns:
        algorithm.storage.restore(columns, own["position"])
    elif trainer.steps and (steps := algorithm.replace_lost_transitions(trainer.steps)):
        yield f"The file has no replay buffer, so learning waits for {steps} new steps."


def _restore_episodes(trainer: Trainer, own: dict[str, Any], trace: Trace | None) -> Iterator[str]:
    source, algorithm = trainer.parts.source, trainer.parts.algorithm
    algorithm.rewards.load_state_dict(own["rewards"])
    with trainer.parts.randomness.forked():
        lost = source.load_state_dict(own["source"]) if own["source"] else []
    if not lost:
        if doubt := source.doubt_after_restoring():
            yield f"{doubt} {source.why_not_restored()}"
        return
    algorithm.end_episodes(lost)
    if 0 in lost:
        trainer.parts.recorder.interrupt()
    cause = None
    if own["source"]["kind"] == "batch" and isinstance(source, SerialSource):
        cause = (
            "The run used a batched environment, and now uses single ones. To go on in the "
            "batch, give it with env_fn= or --env-fn."
        )
    elif len(lost) == source.num_envs:
        cause = _what_has_changed(trainer, trace)
    which = f"Environment(s) {lost}" if len(lost) <= 8 else f"{len(lost)} environments"
    yield (
        f"{which} did not return to the saved state, so new episodes start there. "
        + (cause or source.why_not_restored())
        + _what_is_kept(own["source"])
    )


def _what_has_changed(trainer: Trainer, trace: Trace | None) -> str | None:
    """Replays the probe in the trainer's first environment, whose episode is lost anyway."""
    source = trainer.parts.source
    if trace is None or not trace.can_be_replayed or not isinstance(source, SerialSource):
        return None
    try:
        with trainer.parts.randomness.forked():
            report = check_environment(
                trace, as_policy(trainer.agent), trainer.parts.envs.members[0], None
            )
    except RuntimeError as error:  # an old action may be illegal now, and the run can still go on
        return str(error)
    finally:
        source.restart(trainer.steps)
    if report is None:
        return f"It does not repeat itself from a seed. {source.why_not_restored()}"
    if not report.ok:  # the run goes on in this environment, so that is the one to record
        trainer.parts.recorder.restore(None, None)
    return " ".join(finding.message for finding in report.findings)


def _changed_arithmetic(trainer: Trainer, content: dict[str, Any]) -> Iterator[str]:
    saved, system, here = content["trainer"], content["system"], archive.system_info()
    device = trainer.parts.algorithm.device.type
    pairs = {
        "device": (saved["device"], device),
        "compile": (saved["config"].get("compile", False), trainer.config.compile),
        "format": (content[archive.MARKER], archive.FORMAT_VERSION),
        "torch": (system["torch"], here["torch"]),
        "platform": (system["platform"], here["platform"]),
    }
    if device == "cpu":
        pairs["threads"] = system["threads"], here["threads"]
    changes = [f"{name} {old!r} is now {new!r}" for name, (old, new) in pairs.items() if old != new]
    if changes and trainer.steps:
        yield f"Its state is whole, but rounding and noise may differ: {', '.join(changes)}."
