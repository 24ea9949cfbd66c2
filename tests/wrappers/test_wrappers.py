import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.utils import RunningMeanStd as GymStatistics

import torchnorm
from tests.support.envs import Camera, Glitch, TensorSimulator
from tests.support.fake_cuda import OneDeviceOnly, fake_device
from tests.support.truth import assert_close, assert_same, assert_statistics, normalized
from torchnorm import ObsNorm, RewardNorm, frozen, wrappers
from torchnorm.agents import PPOAgent
from torchnorm.wrappers import NormalizeObservation, NormalizeReward, find_normalizers, vector


def pendulum():
    return gym.make("Pendulum-v1")


def play(env, steps=5, seed=0):
    env.action_space.seed(seed)
    env.reset(seed=seed)
    return [env.step(env.action_space.sample())[:2] for _ in range(steps)]


def played(**arguments):
    env = NormalizeObservation(pendulum(), **arguments)
    play(env)
    return env


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        pendulum,
        Camera,
        lambda: gym.make("FrozenLake-v1"),
        lambda: gym.wrappers.TransformObservation(
            Camera(), lambda obs: obs["image"], Camera().observation_space["image"]
        ),
    ],
)
def test_check_env_passes_and_outputs_lie_in_the_space(make):
    env = NormalizeReward(NormalizeObservation(make()))
    assert all(env.observation_space.contains(obs) for obs, _ in play(env))
    # Learning makes any normalizer fail the determinism checks, gymnasium's too.
    with frozen(find_normalizers(env)):
        check_env(env, skip_render_check=True, skip_close_check=True)


@pytest.mark.parametrize(
    "name,arguments",
    [
        ("NormalizeObservation", {"epsilon": 0}),
        ("NormalizeReward", {"epsilon": -1}),
        ("NormalizeReward", {"gamma": 1.5}),
    ],
)
def test_errors_are_gymnasiums(name, arguments):
    messages = set()
    for library in (wrappers, gym.wrappers):
        with pytest.raises(gym.error.InvalidBound) as caught:
            getattr(library, name)(pendulum(), **arguments)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copies_continue_alike_and_apart(clone):
    norm = ObsNorm(3)
    env = NormalizeReward(NormalizeObservation(pendulum(), norm=norm))
    play(env)
    assert env.spec is not None
    twin = clone(env)
    assert_same(play(twin), play(env))
    assert norm.running_count[0] == 12
    assert gym.make(twin.spec).get_wrapper_attr("obs_norm") is twin.env.obs_norm is not norm


def test_spec_rebuilds_the_wrappers_with_the_same_shared_module():
    norm = ObsNorm(3)
    env = NormalizeReward(NormalizeObservation(pendulum(), norm=norm), gamma=0.5, clip=3)
    rebuilt = gym.make(env.spec)
    assert rebuilt.env.obs_norm is norm
    assert (rebuilt.gamma, rebuilt.reward_norm.clip) == (0.5, 3)
    as_json = gym.envs.registration.EnvSpec.from_json(played(epsilon=0.1).spec.to_json())
    assert gym.make(as_json).epsilon == 0.1


def test_rms_values_are_snapshots_that_refuse_edits_and_take_assignments():
    env = played()
    mean = env.obs_rms.mean
    kept = mean.copy()
    play(env, seed=1)
    assert_same(mean, kept)
    with pytest.raises(ValueError, match="read-only"):
        env.obs_rms.mean[0] = 1
    with pytest.raises(ValueError, match="negative"):
        env.obs_rms.var = -np.ones(3)
    env.obs_rms.mean, env.obs_rms.var, env.obs_rms.count = np.ones(3), np.full(3, 4), 7
    env.obs_rms.count += 1
    env.update_running_mean = False
    assert_close(env.observation(np.full(3, 5.0)), [2, 2, 2])
    assert env.obs_rms.count == 8


@pytest.mark.parametrize("receiver", [played, lambda: played(norm=ObsNorm(3)), "gymnasium"])
@pytest.mark.parametrize("library", [wrappers, gym.wrappers])
def test_an_assigned_rms_stays_shared_in_both_directions(library, receiver):
    giver = library.NormalizeObservation(pendulum())
    taker = gym.wrappers.NormalizeObservation(pendulum()) if receiver == "gymnasium" else receiver()
    replaced, count = taker.obs_rms, taker.obs_rms.count
    taker.obs_rms = giver.obs_rms
    play(giver), play(taker, seed=1), play(giver, seed=2)
    assert taker.obs_rms.count == giver.obs_rms.count == pytest.approx(18.0001)
    assert_close(taker.obs_rms.mean, giver.obs_rms.mean)
    assert replaced.count == count


def test_rms_pickles_and_a_misfit_is_refused():
    source, env = NormalizeReward(pendulum()), NormalizeReward(pendulum())
    play(source)
    env.return_rms = pickle.loads(pickle.dumps(source.return_rms))
    assert env.return_rms.var == source.return_rms.var != 1
    with pytest.raises(ValueError, match="expected shape"):
        env.return_rms = GymStatistics(shape=(3,))
    assert env.return_rms.var == source.return_rms.var


def test_rms_of_a_dict_is_one_per_key():
    source, env = NormalizeObservation(Camera()), NormalizeObservation(Camera())
    play(source)
    env.obs_rms = pickle.loads(pickle.dumps(source.obs_rms))
    assert list(env.obs_rms) == ["image", "velocity"]
    assert_same(env.obs_rms["velocity"].mean, source.obs_rms["velocity"].mean)


def test_eight_wrappers_with_one_module_keep_eight_returns():
    norm, returns, seen = RewardNorm(0.9), np.zeros(8), []
    envs = gym.vector.SyncVectorEnv(
        [lambda: NormalizeReward(pendulum(), norm=norm, collect_only=True)] * 8
    )
    for _, reward in play(envs, 50):
        returns = 0.9 * returns + reward
        seen += returns.tolist()
    assert_statistics(norm, seen)
    assert dict(find_normalizers(envs)) == {"reward_norm": norm}


def test_wrappers_obey_freeze_but_not_eval():
    norm = ObsNorm(3).eval()
    env = played(norm=norm)
    norm.freeze()
    play(env)
    assert norm.running_count[0] == 6


def test_collect_only_learns_and_passes_raw_observations_on():
    norm, raw = ObsNorm(3), pendulum()
    env = NormalizeObservation(pendulum(), norm=norm, collect_only=True)
    steps = play(env)
    assert_same(steps, play(raw))
    assert env.observation_space == raw.observation_space
    assert_statistics(norm, [raw.reset(seed=0)[0], *(obs for obs, _ in steps)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        norm(steps[0][0])


def cameras(mode):
    return gym.vector.SyncVectorEnv([Camera] * 3, autoreset_mode=mode)


def test_same_step_final_observations_are_normalized_and_not_counted():
    raw = cameras("SameStep")
    env = vector.NormalizeObservation(cameras("SameStep"), norm=ObsNorm({"velocity": 2}))
    seen, finals = [raw.reset(seed=0)[0]["velocity"]], 0
    env.reset(seed=0)
    for _ in range(40):
        action = raw.action_space.sample()
        (obs, *_, raw_info), (*_, info) = raw.step(action), env.step(action)
        seen.append(obs["velocity"])
        for i in np.flatnonzero(info.get("_final_obs", [])):
            expected = normalized(raw_info["final_obs"][i]["velocity"], np.concatenate(seen))
            assert_close(info["final_obs"][i]["velocity"], expected)
            finals += 1
    assert finals > 3
    assert_statistics(env.obs_norm["velocity"], np.concatenate(seen))


@pytest.mark.parametrize("mode", ["Disabled", "NextStep"])
def test_partial_reset_touches_only_its_environments(device, mode):
    obs_norm, reward_norm = ObsNorm({"velocity": 2}).to(device), RewardNorm().to(device)
    env = vector.NormalizeObservation(cameras(mode), norm=obs_norm)
    env = vector.NormalizeReward(env, norm=reward_norm)
    play(env, 1)
    obs, _ = env.reset(options={"reset_mask": np.array([True, False, False])})
    assert env.observation_space.contains(obs)
    assert obs_norm["velocity"].running_count[0] == 7
    assert (env.accumulated_reward == 0).tolist() == [True, False, False]


def test_one_nan_spoils_no_later_step():
    env = NormalizeReward(NormalizeObservation(Glitch(pendulum(), 3)))
    with pytest.warns(RuntimeWarning, match="kept 1 NaN"):
        steps = play(env, 8)
    assert [bool(np.isfinite([*obs, reward]).all()) for obs, reward in steps].count(False) == 1


@pytest.mark.parametrize("library", [wrappers, gym.wrappers])
def test_two_wrappers_warn(library):
    with pytest.warns(UserWarning, match="observations are normalized twice"):
        NormalizeObservation(library.NormalizeObservation(pendulum()))
    with pytest.warns(UserWarning, match="rewards are normalized twice"):
        vector.NormalizeReward(
            gym.vector.SyncVectorEnv([lambda: library.NormalizeReward(pendulum())])
        )


def test_a_wrapper_and_a_network_warn():
    norm = ObsNorm(3)
    env = played(norm=norm)
    with pytest.warns(UserWarning, match="normalized twice"):
        torch.nn.Sequential(norm)(env.reset()[0])


@pytest.mark.parametrize(
    "make,arguments,cause",
    [
        (pendulum, {"norm": ObsNorm(4)}, r"for shape \(4,\)"),
        (Camera, {"norm": ObsNorm({"speed": 2})}, "needs the key 'speed'"),
        (pendulum, {"norm": RewardNorm()}, "must be a ObsNorm"),
        (pendulum, {"norm": ObsNorm(3, eps=0.1), "epsilon": 1e-8}, "on the module alone"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(make, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        NormalizeObservation(make(), **arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_shared_module_in_an_async_worker_is_refused(context):
    agent = PPOAgent(3, gym.spaces.Discrete(2))
    envs = gym.vector.AsyncVectorEnv(
        [lambda: NormalizeObservation(gym.make("Pendulum-v1"), norm=agent.obs_norm)],
        context=context,
    )
    with pytest.raises(ValueError, match="out of reach"):
        find_normalizers(envs)
    with pytest.raises(RuntimeError, match="would drift away"):
        envs.reset()
    envs.close(terminate=True)


def test_tensor_simulator_is_normalized_as_a_batch(device):
    simulator, norm = TensorSimulator(device=device), ObsNorm({"policy": 3}).to(device)
    env = NormalizeObservation(simulator, norm=norm)
    env = NormalizeReward(env, norm=RewardNorm(0.0).to(device))
    env.reset()
    for _ in range(20):
        obs, reward, _, _, info = env.step(None)
    rows, last = torch.cat([step["obs"]["policy"] for step in simulator.log]), simulator.log[-1]
    rewards = torch.cat([step["reward"] for step in simulator.log[1:]])
    assert_close(obs["policy"], normalized(last["obs"]["policy"], rows))
    final = last["final_observation"]["policy"]
    assert_close(info["final_observation"]["policy"], normalized(final, rows))
    assert_close(reward, last["reward"] / rewards.std(correction=0))
    env.reset(options={"env_idx": torch.tensor([1, 3], device=device)})
    assert norm["policy"].running_count[0] == len(rows) + 2


def test_tensor_simulator_never_leaves_its_device():
    with fake_device():
        env = NormalizeReward(NormalizeObservation(TensorSimulator(device="cuda")))
        with OneDeviceOnly():
            env.reset()
            for _ in range(2):
                obs, reward, _, _, info = env.step(None)
            env.reset(options={"reset_mask": reward > 0})
    assert obs["critic"].is_cuda and reward.is_cuda and info["final_observation"]["policy"].is_cuda


def test_tensor_simulator_resets_outside_inference_mode():
    env = NormalizeReward(TensorSimulator())
    with torch.inference_mode():
        env.step(None)
    env.reset(options={"env_idx": torch.tensor([1], dtype=torch.int32)})
    assert (env.discounted_reward == 0)[1]


def test_a_subclass_can_override_the_observation_method():
    def clipping(library):
        class Clipping(library.NormalizeObservation):
            def observation(self, observation):
                return super().observation(observation).clip(-0.5, 0.5)

        return [obs for obs, _ in play(Clipping(pendulum()), 20)]

    assert_close(np.array(clipping(wrappers)), np.array(clipping(gym.wrappers)), 1e-4)


def test_a_shallow_copy_of_rms_is_a_snapshot():
    train, evaluation = played(), played()
    evaluation.obs_rms = copy.copy(train.obs_rms)
    play(evaluation)
    assert (round(train.obs_rms.count), round(evaluation.obs_rms.count)) == (6, 12)


def test_an_assigned_gymnasium_rms_gets_edits_and_is_saved_as_it_stands():
    theirs, ours = gym.wrappers.NormalizeObservation(pendulum()), played()
    ours.obs_rms = theirs.obs_rms
    ours.obs_rms.count = 100
    play(theirs)
    assert find_normalizers(ours).state_dict()["obs_norm.running_count"][0] == 106
    with pytest.raises(ValueError, match="not torchnorm's"):
        find_normalizers(theirs)


def test_calling_an_entry_or_a_reward_module_that_a_wrapper_applies_warns():
    env = NormalizeReward(NormalizeObservation(Camera()))
    obs, _ = env.reset()
    with pytest.warns(UserWarning, match="normalized twice"):
        env.env.obs_norm["velocity"](obs["velocity"])
    with pytest.warns(UserWarning, match="normalized twice"):
        env.reward_norm.observe(1.0, False)


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("steps", [3, 4])
def test_what_find_normalizers_saves_lets_the_wrappers_go_on_exactly(is_batch, steps, tmp_path):
    def short():
        return gym.make("Pendulum-v1", max_episode_steps=4)

    def wrapped(env):
        module = torchnorm.wrappers.vector if is_batch else torchnorm.wrappers
        return module.NormalizeReward(module.NormalizeObservation(env))

    env = wrapped(gym.vector.SyncVectorEnv([short] * 2) if is_batch else short())
    env.reset(seed=0)
    action = np.ones(env.action_space.shape, "f")
    for _ in range(steps):
        env.step(action)
    torchnorm.save(find_normalizers(env), tmp_path / "a.safetensors")
    again = wrapped(copy.deepcopy(env.env.env))
    torchnorm.load(tmp_path / "a.safetensors", into=find_normalizers(again))
    for _ in range(3):
        np.testing.assert_equal(again.step(action)[:2], env.step(action)[:2])
    for_evaluation = find_normalizers(NormalizeReward(NormalizeObservation(short())))
    torchnorm.load(tmp_path / "a.safetensors", into=for_evaluation)
    assert for_evaluation["obs_norm"].running_count[0] > steps
