"""Brings the content of older files to the present format."""

import ast
import re
from typing import Any

import numpy as np
import torch

from torchnorm.files.plain_data import Node, dtype_text

Content = dict[str, Any]
_ARRAY = r"(a tensor|an array) of shape (\(.*?\)) and (.*)"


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


def from_format_2(content: Content) -> Content:
    """Format 2 listed a loop's entries by their names, such as `state['replay'][0]`."""
    if "loop" not in content:
        return content
    nested: Content = {}
    for name, entry in content["loop"]["entries"].items():
        *keys, last = _keys_in(ast.parse(name, mode="eval").body)
        holder = nested
        for key in keys:
            holder = holder.setdefault(key, {})
        holder[last] = _entry_node(entry["kind"], entry["content"])
    tree = "dict", [(("value", key), _node(item)) for key, item in nested.items()]
    return {**content, "loop": {"state": tree, "generators": content["loop"]["generators"]}}


def _keys_in(name: ast.expr) -> list[Any]:
    if not isinstance(name, ast.Subscript):
        return []
    return [*_keys_in(name.value), ast.literal_eval(name.slice)]


def _entry_node(kind: str, content: Any) -> Node:
    if kind == "plain data":
        return content[0], content[1]
    if (array := re.fullmatch(_ARRAY, kind)) is None:
        return "object", (kind, content, ("dict", []))
    shape, dtype = ast.literal_eval(array[2]), array[3]
    if array[1] == "a tensor":
        return "large tensor", (content, dtype, shape, True)
    has_fields = dtype.startswith(("[", "{"))
    described = dtype_text(np.dtype(ast.literal_eval(dtype) if has_fields else dtype))
    return "large array", (content, described, shape)


def _node(nested: Node | dict[Any, Any]) -> Node:
    """Names do not tell a list from a dict with the keys 0, 1 and so on."""
    if not isinstance(nested, dict):
        return nested
    items = [(("value", key), _node(item)) for key, item in nested.items()]
    return "dict or list" if list(nested) == list(range(len(nested))) else "dict", items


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
