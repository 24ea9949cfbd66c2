"""Continues a run from its file."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchnorm import files
from torchnorm.acting import AgentActor
from torchnorm.agents._base import unpack
from torchnorm.agents._compiled import uncompiled
from torchnorm.agents._files import agent_in
from torchnorm.envs import making, protocols
from torchnorm.envs.record import difference, is_same, record_of
from torchnorm.envs.serial import SerialSource
from torchnorm.files import archive
from torchnorm.probe import Trace, read_probe
from torchnorm.training._callbacks import Callback
from torchnorm.training._loop import Trainer
from torchnorm.training._trainers import TRAINERS
from torchnorm.training.algorithms.off_policy import OffPolicy
from torchnorm.verify import check_environment


def resume(
    path: files.FilePath,
    env_id: str | None = None,
    *,
    env_fn: Callable[[], Any] | None = None,
    allow_other_env: bool = False,
    total_timesteps: int | None = None,
    learning_rate: float | None = None,
    eval_every: int | None = None,
    checkpoint_every: int | None = None,
    num_envs: int | None = None,
    compile: bool | None = None,
    eval_env_fn: Callable[[], Any] | None = None,
    agent: Any = None,
    callbacks: Iterable[Callback] = (),
    device: str | torch.device | None = None,
    out: files.FilePath | None = None,
    overwrite: bool = False,
    log_dir: files.FilePath | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Trainer:
    """The trainer in `path`, at the very step where it was saved. Call `learn()` to go on.

    It warns about anything that keeps the run from being exact. A hyperparameter that is None
    stays as the file has it.

    Args:
        path: A file that a trainer wrote to `out`, or that `torchnorm.save(trainer, path)` wrote.
        env_id: By default the file's environment is made again. One that has wrappers or is not
            registered must be given, by id or as `env_fn`.
        env_fn: A function that makes the environment, in place of `env_id`.
        allow_other_env: Go on in an environment that differs from the file's.
        total_timesteps: A new length for the run, which also stretches its schedules.
        learning_rate: A new rate. With annealing it is the rate at step 0, as before.
        eval_every: A new number of steps between evaluations.
        checkpoint_every: A new number of steps between saves to `out`.
        num_envs: With a new number all episodes start anew. A batched simulator sets it itself.
        compile: Whether to use `torch.compile` from here on.
        eval_env_fn: A function that makes the environment for evaluations.
        agent: A subclassed or modified agent to load into.
        callbacks: They are not stored in the file, so give them again.
        device: Where to train. It may differ from the device that saved the file.
        out: Where `learn` saves, which may be `path` itself. By default it saves nothing.
        overwrite: Let `out` replace a file other than `path`.
        log_dir: A folder for TensorBoard's logs. By default nothing is logged.
        progress: Show a progress bar.
        distributed: Train together with all ranks of the default process group (PPO only).
    """
    content = archive.read(path)
    with files.blaming(path):
        if not archive.is_ours(content) or "trainer" not in content:
            raise ValueError("it holds no trainer. Only torchnorm.save(trainer, path) can resume.")
        saved, agent = content["trainer"], _loaded_agent(content, agent)
        kind = TRAINERS[saved["algorithm"]]
        # Through the dataclass, so that a file can name hyperparameters and no other argument.
        config = dict(vars(kind.ALGORITHM.CONFIG(**saved["config"])))
        specs = agent.actor_spec, agent.action_spec
        trace = read_probe(content["probe"], *specs).trace if "probe" in content else None
    if total_timesteps is not None and total_timesteps < saved["steps"]:
        raise ValueError(
            f"total_timesteps is the length of the whole run, which is at step "
            f"{saved['steps']} already; got {total_timesteps}."
        )
    if env_id is None and env_fn is None:
        env_fn = making.factory_for(agent.env_record)
    else:
        env_fn = making.env_factory(env_id, env_fn)
    made = [first := env_fn()]  # the trainer's first, since `env_fn` may have only one to give
    if not _is_the_same_environment(first, agent, saved, allow_other_env):
        trace = None
    if protocols.is_batched(first):
        config |= {"num_envs": 1, "vectorize": "serial"}
    changes = {
        "total_timesteps": total_timesteps,
        "learning_rate": learning_rate,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "num_envs": num_envs,
        "compile": compile,
    }
    config |= {name: value for name, value in changes.items() if value is not None}
    same_file = out is not None and files.resolved(out) == files.resolved(path)
    trainer = kind(
        env_fn=lambda: made.pop() if made else env_fn(),
        eval_env_fn=eval_env_fn,
        agent=agent,
        callbacks=callbacks,
        device=device,
        out=out,
        overwrite=overwrite or same_file,
        log_dir=log_dir,
        progress=progress,
        distributed=distributed,
        **config,
    )
    with files.blaming(path):
        reasons = [
            *_restore(trainer, content, trace, first),
            *_changed_arithmetic(trainer, content),
        ]
    if same_file and trainer.parts.out is not None:
        trainer.parts.out.claim(content["fingerprint"], trainer.steps)
        trainer.parts.out.overwrite = overwrite
    if learning_rate is not None:
        trainer.parts.algorithm.learning_rate.fill_(trainer.config.learning_rate)
    for reason in reasons:
        warnings.warn(f"The resumed run is not exact. {reason}", stacklevel=2)
    if saved["log_dir"] and log_dir is None:
        warnings.warn(
            f"The run logged to {saved['log_dir']!r}, and now logs nowhere. To go on logging, "
            "give log_dir= or --log-dir.",
            stacklevel=2,
        )
    return trainer


def _loaded_agent(content: dict[str, Any], agent: Any) -> Any:
    if agent is None:
        return agent_in(content)
    agent = uncompiled(agent)
    agent.restore_from(*unpack(content))
    agent.fix_weights(content["agent"]["description"]["fixed"])
    return agent


def _is_the_same_environment(
    env: Any, agent: Any, saved: dict[str, Any], allow_other: bool
) -> bool:
    making.require_raw(env)
    found = record_of(env)
    if saved["environment"] is not None and is_same(saved["environment"], found):
        agent.env_record = found
    if (complaint := difference(agent.env_record, found)) and not allow_other:
        if not protocols.is_batched(env):  # the user may still need a simulator
            env.close()
        raise ValueError(
            f"{complaint} Give the original with env_fn= or --env-fn, or accept the change with "
            "allow_other_env=True or --allow-other-env."
        )
    return complaint is None


def _restore(
    trainer: Trainer, content: dict[str, Any], trace: Trace | None, env: Any
) -> Iterator[str]:
    """Yields what could not be restored, as the two functions below do."""
    saved, parts = content["trainer"], trainer.parts
    then = len(saved["ranks"]), saved["config"]["num_envs"]
    now = parts.ranks.size, trainer.config.num_envs
    rank = trainer.rank % len(saved["ranks"])
    own, prefix = saved["ranks"][rank], f"{rank}/"
    trainer.restore_counters(saved, own)
    parts.recorder.restore(trace, saved.get("recorder"))
    parts.algorithm.load_state_dict(saved["learner"])
    has_replay = isinstance(parts.algorithm, OffPolicy)
    if has_replay or then == now:
        columns = {
            name.removeprefix(prefix): column
            for name, column in content["bulk"].items()
            if name.startswith(prefix)
        }
        yield from _restore_transitions(trainer, columns, own)
    if then == now:
        yield from _restore_episodes(trainer, own, trace, env)
        return
    parts.source.restart(trainer.steps)
    parts.recorder.interrupt()
    yield (
        f"It had {then[0]} process(es) with {then[1]} environment(s) each, and now has "
        f"{now[0]} with {now[1]}, so new episodes start."
    ) + ("" if has_replay else " The unfinished rollout is dropped.")


def _restore_transitions(
    trainer: Trainer, columns: dict[str, Any], own: dict[str, Any]
) -> Iterator[str]:
    algorithm = trainer.parts.algorithm
    if columns:
        algorithm.storage.restore(columns, own["position"])
    elif isinstance(algorithm, OffPolicy) and trainer.steps:
        steps = algorithm.refill(min(trainer.steps, trainer.config.refill_steps))
        yield f"The file has no replay buffer, so learning waits for {steps} new steps."


def _restore_episodes(
    trainer: Trainer, own: dict[str, Any], trace: Trace | None, env: Any
) -> Iterator[str]:
    source, algorithm = trainer.parts.source, trainer.parts.algorithm
    algorithm.rewards.load_state_dict(own["rewards"])
    with trainer.parts.randomness.forked():
        lost = source.load_state_dict(own["source"]) if own["source"] else []
    if not lost:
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
        cause = _what_has_changed(trainer, trace, env)
    which = f"Environment(s) {lost}" if len(lost) <= 8 else f"{len(lost)} environments"
    yield (
        f"{which} did not return to the saved state, so new episodes start there. "
        + (cause or source.why_not_restored())
    )


def _what_has_changed(trainer: Trainer, trace: Trace | None, env: Any) -> str | None:
    """Replays the probe in the trainer's first environment, whose episode is lost anyway."""
    source = trainer.parts.source
    if trace is None or not trace.can_be_replayed or not isinstance(source, SerialSource):
        return None
    try:
        with trainer.parts.randomness.forked():
            report = check_environment(trace, AgentActor(trainer.agent), env, recipe=None)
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
