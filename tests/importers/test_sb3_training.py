"""A trainer goes on from where the SB3 model stopped."""

import numpy as np
import pytest
import torch
from sb3_contrib import TQC
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise

import torchnorm
from tests.support.runs import saved_state
from tests.support.truth import assert_close, assert_same
from torchnorm import training
from torchnorm.held import cloned
from torchnorm.importers import agent_from_sb3

pytestmark = pytest.mark.filterwarnings("ignore:No statistics")

REPLAY = {"buffer_size": 500, "batch_size": 7, "tau": 0.25, "gamma": 0.98, "learning_rate": 0.02}
ENTROPY = {"ent_coef": 0.2, "target_entropy": -0.5}
NOISE = NormalActionNoise(np.zeros(1), np.full(1, 0.5))
ADVANTAGES = {"gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.01, "max_grad_norm": 2.0}


@pytest.fixture
def going_on(tmp_path):
    def start(model, trainer_type, **options):
        model.save(tmp_path / "model.zip")
        torchnorm.save(agent_from_sb3(tmp_path / "model.zip"), tmp_path / "agent.pt")
        agent = torchnorm.load(tmp_path / "agent.pt")
        return trainer_type("Pendulum-v1", agent=agent, progress=False, device="cpu", **options)

    return start


def small(algorithm, **options):
    kwargs = {"net_arch": [8]}
    return algorithm("MlpPolicy", "Pendulum-v1", device="cpu", policy_kwargs=kwargs, **options)


@pytest.mark.parametrize(
    "algorithm,trainer_type,shared,theirs,ours",
    [
        (SAC, training.SAC, REPLAY | ENTROPY, {"train_freq": 4}, {"train_every": 4}),
        (
            TQC,
            training.TQC,
            REPLAY,
            {"top_quantiles_to_drop_per_net": 5, "ent_coef": "auto_0.1", "gradient_steps": -1},
            {"dropped_quantiles": 5, "ent_coef": "auto", "gradient_steps": None},
        ),
        (
            TD3,
            training.TD3,
            REPLAY | {"policy_delay": 3, "target_noise_clip": 0.4},
            {"target_policy_noise": 0.3, "action_noise": NOISE, "train_freq": (1, "episode")},
            {"target_noise": 0.3, "exploration_noise": 0.5, "train_every": "episode"},
        ),
        (DDPG, training.TD3, REPLAY, {}, {"policy_delay": 1, "target_noise_clip": 0}),
        (
            PPO,
            training.PPO,
            ADVANTAGES | {"learning_rate": 0.02, "target_kl": 0.1},
            {"n_steps": 64, "batch_size": 16, "n_epochs": 3, "clip_range": 0.3, "vf_coef": 0.4},
            {"num_steps": 64, "num_minibatches": 4, "update_epochs": 3, "clip_coef": 0.3}
            | {"vf_coef": 0.8, "anneal_lr": False},
        ),
        (A2C, training.PPO, ADVANTAGES, {}, {"num_steps": 2048, "learning_rate": 3e-4}),
    ],
)
def test_hyperparameters_come_along(algorithm, trainer_type, shared, theirs, ours, going_on):
    model = small(algorithm, **shared, **theirs)
    config = going_on(model, trainer_type).config
    assert {name: getattr(config, name) for name in shared | ours} == shared | ours
    assert going_on(model, trainer_type, gamma=0.5).config.gamma == 0.5


@pytest.mark.parametrize("last,expected", [(0.004, 0.004), (0.0, 3e-4)])
def test_a_schedule_goes_on_at_its_last_rate_unless_it_has_run_out(last, expected, going_on):
    model = small(SAC, buffer_size=9, learning_rate=lambda remaining: 0.01 * remaining + last)
    model.learning_starts, model.batch_size = 0, 2
    assert going_on(model.learn(2), training.SAC).config.learning_rate == expected


@pytest.mark.parametrize(
    "algorithm,trainer_type",
    [(SAC, training.SAC), (TQC, training.TQC), (TD3, training.TD3), (DDPG, training.TD3)],
)
def test_critics_targets_and_temperature_come_along(algorithm, trainer_type, going_on):
    model = small(algorithm, learning_starts=5, **REPLAY).learn(12)
    trainer, obs, action = going_on(model, trainer_type), torch.randn(6, 3), torch.rand(6, 1)
    learner = trainer._algorithm
    for ours, theirs in (
        (trainer.agent.critic, model.critic),
        (learner.targets["critic"], model.critic_target),
    ):
        values = theirs(obs, action)
        values = values.flatten(1) if algorithm is TQC else torch.cat(values, 1).expand(6, 2)
        assert_close(ours(obs, action), values)
    if trainer_type is training.TD3:
        assert_close(learner.targets["actor"](obs).tanh(), model.actor_target(obs))
    else:
        assert learner.log_alpha.item() == model.log_ent_coef.item() != 0


HANDOVER = {"refill_steps": 10, "learning_starts": 0}  # which ends after 50 gradient steps
OFF_POLICY = [(SAC, training.SAC), (TQC, training.TQC), (TD3, training.TD3)]


def actor_losses(trainer, offset):
    """Those of every second gradient step, with `offset` added to the trained critic's output."""
    trainer.agent.critic.register_forward_hook(lambda _, __, values: values + offset)
    learner, steps = trainer._algorithm, []
    learn_from = learner.learn_from
    learner.learn_from = lambda *given: steps.append(cloned(learn_from(*given))) or steps[-1]
    trainer.learn(69)
    return torch.stack([metrics["losses/actor_loss"] for metrics in steps[1::2]])


@pytest.mark.parametrize("algorithm,trainer_type", OFF_POLICY)
def test_the_actor_goes_over_from_the_first_critic_to_the_trained_one(
    algorithm, trainer_type, going_on
):
    model = small(algorithm, **REPLAY | {"learning_rate": 1e-12})  # so that no weight moves
    plain, raised = (actor_losses(going_on(model, trainer_type, **HANDOVER), n) for n in (0, 1))
    share_of_trained_critic = np.minimum(np.arange(1, 60, 2) / 50, 1)
    assert_close(plain - raised, share_of_trained_critic, 1e-4)


@pytest.mark.parametrize("split", [30, 70], ids=["during", "after"])
@pytest.mark.parametrize("algorithm,trainer_type", OFF_POLICY)
def test_an_imported_agents_run_resumes_exactly_around_the_handover(
    algorithm, trainer_type, split, going_on, tmp_path
):
    model, path = small(algorithm, **REPLAY), tmp_path / "run"
    whole = going_on(model, trainer_type, **HANDOVER).learn(80)
    state = saved_state(going_on(model, trainer_type, **HANDOVER).learn(split), path)
    assert (state["trainer"]["learner"]["imported_critic"] is None) == (split == 70)
    resumed = training.resume(path, progress=False, device="cpu").learn(80 - split)
    assert_same(saved_state(resumed, path), saved_state(whole, path))
