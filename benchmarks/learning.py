"""PPO's learning curves with its defaults, beside published returns.

Each finished run is kept in `--folder`, so the script can be stopped and started again.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

import torchnorm
from benchmarks.machine import describe_machine
from torchnorm.training import PPO

SEEDS = (1, 2, 3)
# Mean and standard deviation of the training return of CleanRL's PPO.
PUBLISHED = {
    "Hopper-v4": (2383, 272),
    "HalfCheetah-v4": (1443, 46),
    "Walker2d-v4": (2288, 572),
}


@dataclass
class Args:
    envs: tuple[str, ...] = tuple(PUBLISHED)
    seeds: tuple[int, ...] = SEEDS
    folder: Path = Path("runs/learning")
    plot: Path | None = None
    """Draw the curves into this image."""


def run(env_id: str, seed: int) -> dict:
    trainer = PPO(env_id, seed=seed, total_timesteps=1_000_000, progress=False)
    curve = []
    for _ in range(100):
        trainer.learn(trainer.config.total_timesteps // 100)
        curve.append((trainer.steps, trainer.mean_return))
    evaluation = torchnorm.evaluate(trainer.agent, env_id, episodes=10)
    return {"curve": curve, "evaluation": evaluation.mean_return, "machine": describe_machine()}


def draw(results: dict[str, dict[int, dict]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 3), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (env_id, runs) in zip(panels, results.items(), strict=True):
        mean, std = PUBLISHED[env_id]
        axes.axhspan(mean - std, mean + std, color="0.88", label="published, ± 1 sd")
        for seed, result in runs.items():
            (line,) = axes.plot(*np.transpose(result["curve"]), label=f"seed {seed}")
            axes.plot(result["curve"][-1][0], result["evaluation"], "*", color=line.get_color())
        axes.set(title=env_id, xlabel="environment steps")
    panels[0].set_ylabel("mean of the last 100 episodes")
    panels[0].plot([], "k*", label="deterministic")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main(args: Args) -> None:
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[int, dict]] = {env_id: {} for env_id in args.envs}
    print("| Task | Last 100 training episodes, by seed | Mean | Deterministic | Published |")
    print("|---|---|---|---|---|")
    for env_id, runs in results.items():
        for seed in args.seeds:
            file = args.folder / f"{env_id}-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(run(env_id, seed)))
            runs[seed] = json.loads(file.read_text())
        finals = [result["curve"][-1][1] for result in runs.values()]
        played = [result["evaluation"] for result in runs.values()]
        print(
            f"| {env_id} | {', '.join(f'{r:.0f}' for r in finals)} | {np.mean(finals):.0f} | "
            f"{', '.join(f'{r:.0f}' for r in played)} | "
            f"{' ± '.join(map(str, PUBLISHED[env_id]))} |",
            flush=True,
        )
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main(tyro.cli(Args))
