"""The hyperparameters with which a trainer goes on where an SB3 model stopped.

A value that our trainers cannot take is left out. Counts of steps are summed over SB3's
environments, since our trainers start with one.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from torchnorm import options
from torchnorm.files.inert import class_name, field, real
from torchnorm.importers.sb3.saved_model import SavedModel
from torchnorm.importers.statistics import numbers

SPENT_RATE = 1e-6  # a schedule that ended below this has run out


def hyperparameters_of(model: SavedModel, kind: str) -> dict[str, object]:
    found = _on_policy(model) if kind == "ppo" else _off_policy(model, kind)
    found["gamma"] = _number(model.json_value("gamma"), options.fraction)
    return {name: value for name, value in found.items() if value is not None}


def log_temperature(model: SavedModel) -> float | None:
    """The log of the entropy weight. A fixed one is kept too, in case the user lets it learn."""
    if fixed := _number(model.json_value("ent_coef")):
        return math.log(fixed)
    variables = model.member("pytorch_variables.pth", "tensors.pth")
    if variables is None or (learned := (variables.content or {}).get("log_ent_coef")) is None:
        return None
    return _number(variables.tensor(learned).item(), options.number)


def _number(value: object, rule: Callable[[str, object], float] = options.positive) -> float | None:
    with contextlib.suppress(ValueError):
        return rule("", value)
    return None


def _count(model: SavedModel, name: str) -> float | None:
    return _number(model.json_value(name), options.count)


def _learning_rate(model: SavedModel) -> float | None:
    """A schedule's last rate is a number in the optimizer's file."""
    if (rate := model.constant("learning_rate")) is not None:
        return _number(rate)
    optimizer = model.member("policy.optimizer.pth", "actor.optimizer.pth")
    last = optimizer and real(optimizer.content["param_groups"][0]["lr"])
    return _number(last, functools.partial(options.number, low=SPENT_RATE))


def _on_policy(model: SavedModel) -> dict[str, Any]:
    value_weight = _number(model.json_value("vf_coef"), options.at_least_zero)
    found = {
        "gae_lambda": _number(model.json_value("gae_lambda"), options.fraction),
        "ent_coef": _number(model.json_value("ent_coef"), options.at_least_zero),
        "vf_coef": value_weight and _number(2 * value_weight),  # our loss is half of SB3's
        "max_grad_norm": _number(model.json_value("max_grad_norm")),
    }
    if "clip_range" not in model:  # the steps and rates of A2C and TRPO do not suit PPO
        return found
    if (steps := _count(model, "n_steps")) and (batch := _count(model, "batch_size")):
        rollout = steps * (_count(model, "n_envs") or 1)
        found |= {"num_steps": rollout, "num_minibatches": max(rollout // max(batch, 2), 1)}
    rate = _learning_rate(model)
    return found | {
        "learning_rate": rate,
        "anneal_lr": False if rate else None,
        "update_epochs": _count(model, "n_epochs"),
        "clip_coef": _number(model.constant("clip_range")),
        "target_kl": _number(model.json_value("target_kl")),
    }


def _off_policy(model: SavedModel, kind: str) -> dict[str, object]:
    tau = _number(model.json_value("tau"), options.fraction)
    found = {
        "learning_rate": _learning_rate(model),
        "buffer_size": _count(model, "buffer_size"),
        "batch_size": _count(model, "batch_size"),
        "tau": tau and tau / (_count(model, "target_update_interval") or 1),
        "train_every": _train_every(model),
        "gradient_steps": _count(model, "gradient_steps"),  # -1 means what our default does
    }
    if kind == "td3":
        return found | {
            "exploration_noise": _noise(model),
            "policy_delay": _count(model, "policy_delay"),
            "target_noise": _number(model.json_value("target_policy_noise"), options.at_least_zero),
            "target_noise_clip": _number(
                model.json_value("target_noise_clip"), options.at_least_zero
            ),
        }
    dropped = model.json_value("top_quantiles_to_drop_per_net") if kind == "tqc" else None
    return found | {
        "ent_coef": _number(model.json_value("ent_coef"), options.at_least_zero),
        "target_entropy": _number(model.attribute("target_entropy"), options.number),
        "dropped_quantiles": _number(dropped, options.count_or_zero),
    }


def _train_every(model: SavedModel) -> float | str | None:
    every = model.attribute("train_freq")
    by_episode = _count(model, "n_episodes_rollout")  # before SB3 1.0
    if class_name(every) == "TrainFreq":
        every, unit = every.args
        by_episode = unit.args[-1].lower() == "episode"
    if by_episode:
        return "episode"
    steps = _number(every, options.count)
    return steps and steps * (_count(model, "n_envs") or 1)


def _noise(model: SavedModel) -> float | None:
    """Only Gaussian noise has a counterpart here."""
    printed = model.json_value("action_noise")
    if not isinstance(printed, dict) or "stable_baselines3" not in str(printed.get(":type:")):
        return None
    noise = model.attribute("action_noise")
    noise = field(noise, "_base_noise", noise)  # of several environments
    if class_name(noise) != "NormalActionNoise" or isinstance(field(noise, "_sigma"), list):
        return None
    return _number(numbers(field(noise, "_sigma")).mean(), options.at_least_zero)
