"""A simulator with managers, as Isaac Lab has them, and the names of its features."""

from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Box, Dict

EVERY_JOINT = SimpleNamespace(name="robot", joint_ids=slice(None))


def joint_pos_rel(env, asset_cfg=EVERY_JOINT): ...


def last_action(env): ...


def term(func, history_length=0, **params):
    return SimpleNamespace(func=func, history_length=history_length, params=params)


class Managed:
    num_envs, single_action_space = 4, Box(-np.inf, np.inf, (2,))
    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (8,)))

    def __init__(self, joints=("hip", "knee")):
        robot = SimpleNamespace(joint_names=joints, find_joints=lambda *_, **__: ([0, 1], joints))
        self.scene = {"robot": robot}
        second = SimpleNamespace(name="robot", joint_ids=[1])
        terms = {"height": term(len), "joint_pos": term(joint_pos_rel, 2)}
        terms |= {"one": term(joint_pos_rel, asset_cfg=second), "actions": term(last_action)}
        self.observation_manager = SimpleNamespace(
            cfg=SimpleNamespace(policy=SimpleNamespace(**terms)),
            active_terms={"policy": list(terms)},
            group_obs_term_dim={"policy": [(1,), (4,), (1,), (2,)]},
            group_obs_dim={"policy": (8,)},
            group_obs_concatenate={"policy": True},
        )
        motors = SimpleNamespace(
            cfg=SimpleNamespace(joint_names=".*", asset_name="robot"), action_dim=2
        )
        self.action_manager = SimpleNamespace(active_terms=["motors"], get_term=lambda name: motors)

    def reset(self, seed=None):
        return {"policy": torch.randn(4, 8)}, {}

    def step(self, action):
        ended = torch.rand(4) < 0.2
        return self.reset()[0], torch.ones(4), ended, ended, {}


FEATURES = "height/0 joint_pos[-1]/hip joint_pos[-1]/knee joint_pos/hip joint_pos/knee one/knee"


NAMES = {
    "observations": {"policy": [*FEATURES.split(), "actions/hip", "actions/knee"]},
    "actions": ["hip", "knee"],
}
