"""Where an environment cannot be replayed, the policy plays in it and `diagnose` judges."""

from dataclasses import replace
from typing import Any

from torchnorm.acting import Actor, own_randomness
from torchnorm.diagnose import diagnose
from torchnorm.nested import Path, path_text, pick
from torchnorm.obs import ObsNorm
from torchnorm.saving import source_for
from torchnorm.spaces import assemble
from torchnorm.verify._report import Report

EPISODES, MAX_STEPS, MAX_VALUES = 10, 2000, 1 << 23  # it plays until the first of these is reached


def check_statistics(actor: Actor, env: Any) -> Report:
    if not _normalizers(actor):
        return Report(unchecked=("Statistics: the policy has no ObsNorm for its observations.",))
    return diagnosis(actor, _played_observations(actor, env))


def diagnosis(actor: Actor, observations: list[Any]) -> Report:
    """`diagnose` for the entries that the actor sees, on a list of observations or of batches."""
    report = Report()
    for path, norm in _normalizers(actor).items():
        found = diagnose(norm, [pick(obs, path) for obs in observations])
        place = f"observation{path_text(path)}: " if path else ""
        findings = tuple(replace(f, message=place + f.message, key=path) for f in found.findings)
        passed = f"{place}Statistics show no fault in {found.samples} observations, but miss many."
        unchecked = tuple(place + text.removeprefix("Not checked: ") for text in found.unchecked)
        report += Report(findings, () if findings else (passed,), unchecked)
    return report


def _normalizers(actor: Actor) -> dict[Path, ObsNorm]:
    """The entries of the module's first `ObsNorm` whose shapes match the environment's."""
    shapes = {path: leaf.shape for path, leaf in actor.obs_spec.leaves()}
    leaves = (leaf for norm in actor.obs_norms()[:1] for leaf in norm.leaves())
    return {path: norm for path, norm in leaves if norm.sample_layout().shape == shapes.get(path)}


def _played_observations(actor: Actor, env: Any) -> list[Any]:
    source, leaves = source_for(actor, env), actor.obs_spec.leaves()
    most_rows = max(MAX_VALUES // sum(leaf.size for _, leaf in leaves), 64)
    rows_per_step = min(source.num_envs, max(most_rows // MAX_STEPS, 1))
    seen, episodes = [], 0
    with actor.without_learning(), own_randomness(actor.device):
        for _ in range(min(MAX_STEPS, most_rows)):
            obs = source.observation()
            rows = (pick(obs, path)[:rows_per_step].to("cpu", copy=True) for path, _ in leaves)
            seen.append(assemble(actor.obs_spec, rows))
            source.step(actor.act_on_batch(obs, deterministic=True))
            episodes += sum(one.env < rows_per_step for one in source.finished_episodes())
            if episodes >= max(EPISODES, 2 * rows_per_step):
                break
    return seen
