"""`RunState`: writes the states of a trainer's parts into one file, and takes them back."""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchnorm import files
from torchnorm.agents.base import Agent, agent_content
from torchnorm.envs.record import record_of
from torchnorm.envs.serial import SerialSource
from torchnorm.envs.source import Source
from torchnorm.files import archive
from torchnorm.info.probe import Trace
from torchnorm.info.step_model import step_model_section
from torchnorm.policy.conversion import as_policy
from torchnorm.policy.recording import Recorder, probe_sections
from torchnorm.training.algorithm import Algorithm
from torchnorm.training.counters import Counters
from torchnorm.training.randomness import Randomness
from torchnorm.training.ranks import Ranks
from torchnorm.training.setup import Environments
from torchnorm.training.storage import Columns
from torchnorm.verification.comparison import check_environment

RankState = tuple[dict[str, object], Columns]  # what differs between ranks, and their transitions


def weights_are_finite(agent: Agent) -> Tensor:
    return torch.stack([weight.isfinite().all() for weight in agent.parameters()]).all()


@dataclasses.dataclass(frozen=True)
class RunState:
    envs: Environments
    source: Source
    algorithm: Algorithm
    ranks: Ranks
    randomness: Randomness
    recorder: Recorder
    counters: Counters
    log_dir: Path | None
    env_kwargs: dict[str, object]  # those with text, which the agent's record lacks

    def of_this_rank(self) -> RankState:
        columns, position = self.algorithm.saved_transitions()
        if self.ranks.size > 1:  # a pickled CUDA tensor would arrive on its own rank's GPU
            columns = {name: column.to("cpu", copy=True) for name, column in columns.items()}
        return {
            "source": self.source.state_dict(),
            "rewards": self.algorithm.rewards.state_dict(),
            **self.counters.own_state(),
            "skipped_steps": self.source.skipped_steps,
            "position": position,
        }, columns

    def write(self, path: Path, everyone: list[RankState]) -> str:
        """Writes the whole run, and gives the file's fingerprint."""
        simulator, algorithm = self.envs.simulator, self.algorithm
        # Some environments change the attributes by which they are recognized as they run.
        is_at_hand = simulator is None or not simulator.has_workers
        run = {
            "algorithm": algorithm.NAME,
            "config": vars(algorithm.config),
            **self.counters.shared_state(),
            "device": algorithm.device.type,
            "log_dir": self.log_dir and _without_private_folders(self.log_dir, path.parent),
            "env_kwargs": self.env_kwargs,
            "environment": record_of(self.envs.members[0]) if is_at_hand else None,
            "recorder": self.recorder.phase,
            "learner": algorithm.state_dict(),
            "ranks": [state for state, _ in everyone],
        }
        large = {f"{i}/{k}": v for i, (_, rows) in enumerate(everyone) for k, v in rows.items()}
        return archive.write(path, {**self.agent_sections(), "trainer": run}, large)

    def agent_sections(self) -> dict[str, object]:
        """Gives the agent and its probe, for a file."""
        agent = self.algorithm.agent
        sections = {"agent": agent_content(agent)} | step_model_section(agent.step_model)
        if (trace := self.recorder.trace()) is not None:
            try:
                sections |= probe_sections(trace, as_policy(agent), self.counters.mean_return, True)
            except Exception as error:  # training never calls a subclass's own forward
                warnings.warn(f"The file gets no probe: agent(obs) raised {error!r}.", stacklevel=2)
        return sections

    def restore(self, content: dict[str, Any], trace: Trace | None) -> Iterator[str]:
        """Puts back all but the agent, and yields each reason why the run is not exact."""
        saved, algorithm, counters = content["trainer"], self.algorithm, self.counters
        then = len(saved["ranks"]), saved["config"]["num_envs"]
        now = self.ranks.size, algorithm.config.num_envs
        rank = self.ranks.rank % len(saved["ranks"])
        own = saved["ranks"][rank]
        counters.load_state(saved, own)
        self.source.skipped_steps = own["skipped_steps"]
        self.recorder.restore(trace, saved.get("recorder"))
        algorithm.load_state_dict(saved["learner"])
        if algorithm.HAS_REPLAY or then == now:
            prefix, stored = f"{rank}/", content["bulk"].items()
            if columns := {k.removeprefix(prefix): v for k, v in stored if k.startswith(prefix)}:
                algorithm.storage.restore(columns, own["position"])
            elif counters.steps and (steps := algorithm.replace_lost_transitions(counters.steps)):
                yield f"The file has no replay buffer, so learning waits for {steps} new steps."
        if then == now:
            yield from self._restore_episodes(own, trace)
        else:
            self.source.restart(counters.steps)
            self.recorder.interrupt()
            yield (
                f"It had {then[0]} process(es) with {then[1]} environment(s) each, and now has "
                f"{now[0]} with {now[1]}, so new episodes start."
                + ("" if algorithm.HAS_REPLAY else " The unfinished rollout is dropped.")
                + _what_is_kept(own["source"])
            )
        if self.envs.simulator is not None and own["source"]:
            self.envs.simulator.restore_lasting_state(own["source"].get("lasting", {}))
        if counters.steps and (changes := ", ".join(self._changed_arithmetic(content))):
            yield f"Its state is whole, but rounding and noise may differ: {changes}."

    def _restore_episodes(self, own: dict[str, Any], trace: Trace | None) -> Iterator[str]:
        source = self.source
        self.algorithm.rewards.load_state_dict(own["rewards"])
        with self.randomness.forked():
            lost = source.load_state_dict(own["source"]) if own["source"] else []
        if not lost:
            if doubt := source.doubt_after_restoring():
                yield f"{doubt} {source.why_not_restored()}"
            return
        self.algorithm.end_episodes(lost)
        if 0 in lost:
            self.recorder.interrupt()
        cause = None
        if own["source"]["kind"] == "batch" and isinstance(source, SerialSource):
            cause = (
                "The run used a batched environment, and now uses single ones. To go on in the "
                "batch, give it with env_fn= or --env-fn."
            )
        elif len(lost) == source.num_envs:
            cause = self._change_in_environment(trace)
        which = f"Environment(s) {lost}" if len(lost) <= 8 else f"{len(lost)} environments"
        yield (
            f"{which} did not return to the saved state, so new episodes start there. "
            + (cause or source.why_not_restored())
            + _what_is_kept(own["source"])
        )

    def _change_in_environment(self, trace: Trace | None) -> str | None:
        """Replays the probe in the first environment, whose episode is lost anyway."""
        if trace is None or not trace.can_be_replayed or not isinstance(self.source, SerialSource):
            return None
        policy = as_policy(self.algorithm.agent)
        try:
            with self.randomness.forked():
                report = check_environment(trace, policy, self.envs.members[0], None)
        except RuntimeError as error:  # an old action may be illegal now, and the run can go on
            return str(error)
        finally:
            self.source.restart(self.counters.steps)
        if report is None:
            return f"It does not repeat itself from a seed. {self.source.why_not_restored()}"
        if not report.ok:  # the run goes on in this environment, so that is the one to record
            self.recorder.restore(None, None)
        return " ".join(finding.message for finding in report.findings)

    def _changed_arithmetic(self, content: dict[str, Any]) -> list[str]:
        """Lists the differences from the saved run that change rounding."""
        saved, system, here = content["trainer"], content["system"], archive.system_info()
        device = self.algorithm.device.type
        pairs = {
            "device": (saved["device"], device),
            "compile": (saved["config"].get("compile", False), self.algorithm.config.compile),
            "format": (content[archive.MARKER], archive.FORMAT_VERSION),
            **{name: (system[name], here[name]) for name in ("torch", "platform")},
        }
        if device == "cpu":
            pairs["threads"] = system["threads"], here["threads"]
        return [
            f"{name} {old!r} is now {new!r}" for name, (old, new) in pairs.items() if old != new
        ]


def _without_private_folders(log_dir: Path, beside: Path) -> str | bool:
    """Gives the log's path from the run's folder, or only True for one that lies elsewhere."""
    folder = files.resolved(beside)
    return log_dir.relative_to(folder).as_posix() if log_dir.is_relative_to(folder) else True


def _what_is_kept(source_state: dict[str, object] | None) -> str:
    """Says what remains of a simulator whose episodes are lost."""
    saved = source_state or {}
    if saved.get("lasting"):
        return (
            " The simulator's step counter, which drives curricula, goes on. All its other state, "
            "such as the level of each environment's terrain, starts anew."
        )
    members = saved.get("own_states")
    has_own_state = saved.get("own_state") or (isinstance(members, list) and any(members))
    return " What the environment's state_dict() gave is dropped." if has_own_state else ""
