"""Brings the content of older files to the present format."""

from typing import Any

import torch

Content = dict[str, Any]


def from_format_1(content: Content) -> Content:
    """Format 1 had one checksum, state per environment, and the storage inside the trainer's."""
    if "trainer" not in content:
        return {**content, "bulk": {}}
    old, kind = content["trainer"], content["agent"]["description"]["kind"]
    trainer = {
        "algorithm": kind,
        **{name: old[name] for name in ("config", "steps", "goal", "evaluations")},
        "device": "cpu" if content["system"]["gpu"] == "none in use" else "cuda",
        "log_dir": None,
        "environment": None,
        "learner": _learner(kind, old),
        "ranks": [_rank(rank) for rank in old["ranks"]],
    }
    bulk = {
        f"{i}/{name}": column
        for i, rank in enumerate(old["ranks"])
        for name, column in (rank["storage"] or {"columns": {}})["columns"].items()
    }
    return {**content, "trainer": trainer, "bulk": bulk}


def _learner(kind: str, old: Content) -> Content:
    config, optimizers = old["config"], old["optimizers"]
    if kind == "ppo":
        return {"optimizer": optimizers["agent"], "learning_rate": config["learning_rate"]}
    storage = old["ranks"][0]["storage"]
    stored = len(storage["columns"]["reward"]) if storage else 0
    return {
        "optimizers": optimizers,
        "targets": {f"critic.{name}": value for name, value in old["target"].items()},
        "log_alpha": old["log_alpha"],
        "random_steps": config["learning_starts"] - old["steps"],
        "waiting_steps": min(config["learning_starts"], config["buffer_size"]) - stored,
        "unlearned_steps": old["untrained_steps"],
        "updates": 0,
        "warm_up": 0,
    }


def _rank(old: Content) -> Content:
    envs, source = old["envs"], None
    if envs:
        source = {
            "kind": "serial",
            "next_episodes": [env["next_episode"] for env in envs],
            "totals": [env["total"] for env in envs],
            "lengths": [env["lengths"].tolist() for env in envs],
            "actions": torch.cat([env["actions"] for env in envs]),
            "obs": [torch.stack(e) for e in zip(*(env["obs"] for env in envs), strict=True)],
            "own_states": [None] * len(envs),
            "heap": None,
        }
    rewards = {
        "returns": old["returns"],
        "statistics": old.get("reward_norm"),
        "history": old.get("reward_history"),
    }
    return {
        "source": source,
        "rewards": rewards,
        "recent_returns": old["recent_returns"],
        "recent_lengths": [],
        "skipped_steps": old["skipped_steps"],
        "position": old["storage"] and old["storage"]["position"],
    }
