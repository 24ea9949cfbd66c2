"""What people do with an SB3 model works, or warns. That includes the reports behind torchnorm."""

import json
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict
from sb3_contrib import TQC
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import torchnorm
from tests.support.processes import ROOT, python
from tests.support.sb3_models import Drift, Playback, small
from tests.support.truth import assert_close, assert_same
from torchnorm.adapters.sb3 import normalized, to_stock
from torchnorm.importers import agent_from_sb3

PPO, IMPORTED = normalized(sb3.PPO), ROOT / "tests/data/imported"
EXPECTED = json.loads((IMPORTED / "expected.json").read_text())
OBS = np.random.default_rng(0).normal([100, 0, -5], 2, (9, 3)).astype(np.float32)
CAMERA = Dict(camera=Box(0, 255, (36, 36, 1), np.uint8), state=Box(90, 110, (2,)))


def actions(model, obs=OBS):
    return model.predict(obs, deterministic=True)[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model = small(sb3.PPO, Drift(), clip_obs=5).learn(64)
    model.save(path := tmp_path_factory.mktemp("sb3") / "model.zip")
    return model, path


def falling(progress):
    return 1e-3 * progress


@pytest.mark.parametrize(
    "algorithm,options",
    [(sb3.SAC, {}), (TQC, {}), (sb3.SAC, {"learning_rate": falling, "train_freq": (1, "episode")})],
)
def test_an_off_policy_model_loads_whole_and_says_that_its_buffer_did_not(
    algorithm, options, tmp_path
):
    (model := small(algorithm, Drift(), **options).learn(40)).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = normalized(algorithm).load(tmp_path / "model", Drift())
    assert_same(actions(loaded), actions(model))
    with pytest.warns(UserWarning, match="replay buffer is empty"):
        loaded.learn(20, reset_num_timesteps=False)
    (loaded := normalized(algorithm).load(tmp_path / "model", Drift())).load_replay_buffer(
        tmp_path / "buffer"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*replay buffer")
        assert loaded.learn(20, reset_num_timesteps=False).reward_norm.running_count == 60


FROM_A_SET = """
import sys, stable_baselines3 as sb3, torchnorm
from tests.support.sb3_models import Drift, small

names = list({"angle", "speed", "height"})
env = Drift(fault=lambda x: x[[sorted(names).index(name) for name in names]])
if sys.argv[1] == "train":
    small(sb3.PPO, env).learn(32).save(sys.argv[2])
print(*names, *(finding.cause for finding in torchnorm.verify(sys.argv[2], env).findings))
"""


def test_observations_built_from_a_set_are_named_in_another_process(tmp_path):
    before, after = (
        python(
            "-c", FROM_A_SET, verb, tmp_path / "m.zip", env={"PYTHONHASHSEED": seed}
        ).stdout.split()
        for verb, seed in (("train", "1"), ("verify", "2"))
    )
    assert before != after[:3] and (before[3:], after[3:]) == ([], ["permuted"])


def test_load_on_an_instance_warns_and_set_parameters_fills_it(tmp_path):
    model, other = (small(sb3.PPO, Playback(CAMERA), seed=seed) for seed in (0, 1))
    model.learn(32).save(tmp_path / "model")
    obs = CAMERA.sample()
    with pytest.warns(UserWarning, match="returns a new model"):
        assert_same(actions(other.load(tmp_path / "model"), obs), actions(model, obs))
    other.set_parameters(tmp_path / "model")
    assert_same(actions(other, obs), actions(model, obs))


class Own(PPO):
    pass


@pytest.mark.parametrize("kind", [PPO, Own])
def test_the_class_can_be_pickled(kind):
    assert pickle.loads(pickle.dumps(kind)) is kind


def test_load_takes_a_new_gamma_and_the_original_policy_kwargs(trained):
    model, path = trained
    assert PPO.load(path, gamma=0.9).reward_norm.gamma == 0.9
    assert PPO.load(path, custom_objects={"gamma": 0.8}).reward_norm.gamma == 0.8
    kwargs = {"policy_kwargs": {"net_arch": [8]}}
    for loaded in PPO.load(path, **kwargs), PPO.load(path, custom_objects=kwargs):
        assert_same(actions(loaded), actions(model))
        assert loaded.obs_norm.clip == 5
    with pytest.raises(ValueError, match="are not the stored ones"):
        PPO.load(path, policy_kwargs={"net_arch": [9]})


def test_set_parameters_keeps_what_was_chosen_for_the_new_model(trained):
    model, path = trained
    (stage := small(sb3.PPO, Drift(), training=False, gamma=0.9, clip_reward=3)).set_parameters(
        path
    )
    assert_same(actions(stage), actions(model))
    assert (stage.reward_norm.gamma, stage.reward_norm.clip, stage.obs_norm.clip) == (0.9, 3, 5)
    assert stage.learn(32).obs_norm.running_count[0] == 64
    with pytest.warns(UserWarning, match="another clip"):
        (stage := small(sb3.PPO, Drift(), clip_obs=10)).set_parameters(path)
    assert stage.obs_norm.clip == 10


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Linear(3, 4)

    def forward(self, x):
        return self.layer(x)


def test_a_pretrained_encoder_arrives_by_weights_or_by_assignment():
    kwargs = {"policy_kwargs": {"features_extractor_class": Encoder, "net_arch": [8]}}
    old, new = (
        sb3.PPO("MlpPolicy", Drift(), **kwargs),
        PPO("MlpPolicy", Drift(), norm_obs=False, **kwargs),
    )
    new.set_parameters(old.get_parameters(), exact_match=False)
    assert_same(actions(new), actions(old))
    for model in old, new:
        torch.manual_seed(1)
        model.policy.features_extractor.layer = torch.nn.Linear(3, 4)
    assert_same(actions(new), actions(old))
    extractor = PPO("MlpPolicy", Drift(), **kwargs).policy.features_extractor
    with pytest.warns(UserWarning, match="without statistics"):
        extractor.load_state_dict(old.policy.features_extractor.state_dict())
    assert_same(extractor.layer.weight, old.policy.features_extractor.layer.weight)


@pytest.mark.parametrize(
    "join", [agent_from_sb3, lambda model, stats: PPO.load(model, vecnormalize=stats)]
)
def test_statistics_that_seem_to_be_anothers_are_questioned(join, tmp_path):
    stats = VecNormalize(DummyVecEnv([Drift]))
    for name, env in ("with", stats), ("without", Drift()):
        sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(64).save(tmp_path / f"{name}.zip")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        join(tmp_path / "with.zip", stats), agent_from_sb3(tmp_path / "without.zip")
    with pytest.warns(UserWarning, match="trained without VecNormalize"):
        join(tmp_path / "without.zip", stats)
    stats.ret_rms.count = 1e6
    with pytest.warns(UserWarning, match="64 steps, and the statistics have seen 1,000,000"):
        join(tmp_path / "with.zip", stats)


@pytest.mark.filterwarnings("ignore:.*(gSDE|side by side)")
@pytest.mark.parametrize(
    "name", sorted(p.stem for p in IMPORTED.glob("*.zip") if p.with_suffix(".pkl").exists())
)
def test_load_takes_every_pair_that_the_importer_does(name, tmp_path):
    kind = name.partition("_")[0].upper()
    algorithm, case = normalized(TQC if kind == "TQC" else getattr(sb3, kind)), EXPECTED[name]
    algorithm.load(IMPORTED / f"{name}.zip", vecnormalize=IMPORTED / f"{name}.pkl").save(
        tmp_path / "one.zip"
    )
    obs = case["obs"]
    obs = {k: np.float32(v) for k, v in obs.items()} if isinstance(obs, dict) else np.float32(obs)
    assert_close(actions(algorithm.load(tmp_path / "one.zip"), obs), case["actions"])
    assert_close(torchnorm.load(tmp_path / "one.zip").act(obs), case["actions"])


WITHOUT_TORCHNORM = """
import pickle, sys
sys.modules["torchnorm"] = None
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tests.support.sb3_models import Playback

for name, space, obs, expected in pickle.load(open(f"{sys.argv[1]}/cases.pkl", "rb")):
    env = VecNormalize.load(f"{sys.argv[1]}/{name}.pkl", DummyVecEnv([lambda: Playback(space)]))
    model = getattr(sb3, name).load(f"{sys.argv[1]}/{name}.zip", env)
    print(abs(model.predict(env.normalize_obs(obs), deterministic=True)[0] - expected).max())
    model.learn(8)
"""


def test_a_colleague_without_torchnorm_gets_the_same_actions_and_trains_on(tmp_path):
    cases = []
    for algorithm, space in (sb3.PPO, CAMERA), (sb3.SAC, Box(90, 110, (3,))):
        model, name = small(algorithm, Playback(space), clip_obs=1.2).learn(32), algorithm.__name__
        model.save(tmp_path / "own.zip")
        source = model if algorithm is sb3.SAC else tmp_path / "own.zip"
        to_stock(source, tmp_path / f"{name}.zip", tmp_path / f"{name}.pkl")
        cases.append((name, space, obs := space.sample(), actions(model, obs)))
        assert_close(
            agent_from_sb3(tmp_path / f"{name}.zip", tmp_path / f"{name}.pkl").act(obs),
            cases[-1][3],
        )
    (tmp_path / "cases.pkl").write_bytes(pickle.dumps(cases))
    errors = python("-c", WITHOUT_TORCHNORM, tmp_path).stdout.split()
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


def test_a_policy_exports_straight_after_learning(tmp_path):
    model = small(sb3.SAC, gym.make("Pendulum-v1")).learn(20)
    torchnorm.export(model, tmp_path / "policy.pt")
    assert_close(torch.jit.load(tmp_path / "policy.pt")(torch.tensor(OBS)), actions(model))
