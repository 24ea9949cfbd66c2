import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import DummyVecEnv

import torchnorm
from benchmarks.timing import peak_bytes
from tests.support import simulators as sims
from tests.support.envs import Camera
from tests.support.processes import python
from tests.support.runs import Recorder, short_run
from tests.support.truth import assert_close, assert_statistics
from torchnorm import wrappers
from torchnorm.agents import PPOAgent

pytestmark = pytest.mark.filterwarnings("ignore:The environment gives no last observation")

WITH_LAST_OBS = {
    "next-step": lambda: sims.vector_counters("NextStep"),
    "same-step": lambda: sims.vector_counters("SameStep"),
    "disabled": lambda: sims.vector_counters("Disabled"),
    "isaac with final_obs": sims.IsaacCountersWithFinalObs,
    "mjlab without autoreset": lambda: sims.MjlabCounters(auto_reset=False),
    "maniskill": sims.ManiSkillVector,
    "maniskill without autoreset": lambda: sims.ManiSkillVector(auto_reset=False),
    "rsl_rl": sims.RslRlCounters,
}
WITHOUT_LAST_OBS = {
    "isaac": sims.IsaacCounters,
    "mjlab": sims.MjlabCounters,
    "rsl_rl without final_obs": lambda: sims.RslRlCounters(sims.IsaacCounters),
}
BATCHES = WITH_LAST_OBS | WITHOUT_LAST_OBS


def recorded(kind, env_fn, steps=192, **options):
    options = {"actor_keys": ["policy"], **options}
    options |= {"action_bounds": (-1, 1)} if kind != "ppo" else {"num_steps": 12}
    trainer = short_run(kind, env_fn=env_fn, callbacks=[recorder := Recorder()], **options)
    return trainer.learn(steps), recorder


def rows_of(recorder):
    steps = recorder.steps
    columns = {
        name: torch.cat([getattr(s, name)["policy"] for s in steps]) for name in ("obs", "next_obs")
    }
    for name in ("reward", "terminated", "ended", "valid"):
        columns[name] = torch.cat([getattr(step, name) for step in steps])
    return columns


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_every_valid_row_is_a_true_transition_and_counts_once(kind, name):
    trainer, recorder = recorded(kind, BATCHES[name])
    rows = rows_of(recorder)
    index, _, step = rows["obs"].T
    is_last, is_filler = step == 2 + index, step == 3 + index
    is_blind = is_last & (name in WITHOUT_LAST_OBS)
    left_out = is_filler | (is_blind & (index % 2 == 1) & (kind == "sac"))
    valid = rows["valid"]
    assert is_filler.any() == (name == "next-step")
    assert valid.tolist() == (~left_out).tolist()
    assert len(rows["obs"].unique(dim=0)) == 192
    moved = torch.tensor([0, 0, 1]) * ~is_blind[:, None]
    assert_close(rows["next_obs"][valid], (rows["obs"] + moved)[valid], 0)
    assert_close(rows["reward"][valid], step[valid] + 1, 0)
    assert rows["ended"].tolist() == (is_last | is_filler).tolist()
    assert rows["terminated"].tolist() == (is_last & (index % 2 == 0)).tolist()
    assert_statistics(trainer.agent.obs_norm["policy"], rows["obs"][valid])
    returns = torch.tensor([sum(0.99**k * (n - k) for k in range(n)) for n in range(9)])
    assert_statistics(trainer.agent.reward_norm, returns.double()[step[valid].long() + 1], 1e-6)
    assert len(recorder.episodes) == is_last.sum() and trainer.skipped_steps == 0
    for episode in recorder.episodes:
        assert episode.length == 3 + episode.env
        assert episode.total_reward == sum(range(episode.length + 1))
    if kind == "sac":
        stored, position = trainer._algorithm.storage.saved()
        assert_close(stored["reward"].roll(-position)[-100:], rows["reward"][valid][-100:], 0)


@pytest.mark.filterwarnings("ignore:.*seen no data")
@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("episodes,lengths", [(2, [3, 4]), (9, [3, 4, 5, 6] * 2 + [3])])
def test_evaluating_a_batch_does_not_favour_short_episodes(name, episodes, lengths):
    actions = sims.ACTIONS if name in ("next-step", "same-step", "disabled") else 1
    agent = PPOAgent({"policy": 3, "other": 5}, actions, actor_keys=["policy"])
    result = torchnorm.evaluate(agent, BATCHES[name](), episodes)
    assert result.lengths == lengths
    assert result.returns == [sum(range(length + 1)) for length in lengths]


@pytest.mark.filterwarnings("ignore:.*seen no data")
def test_episodes_under_way_in_a_batch_without_reset_do_not_count():
    env = sims.RslRlCounters()
    env.step(torch.zeros(4, 1))
    agent = PPOAgent({"policy": 3, "critic": 1}, 1)
    assert torchnorm.evaluate(agent, env, 4).lengths == [3, 4, 5, 6]


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_an_episode_that_terminates_at_its_time_limit_has_terminated(mode):
    def single():
        return gym.wrappers.TimeLimit(sims.Counter(0), 3)

    def batch():
        return gym.vector.SyncVectorEnv([single] * 2, autoreset_mode=mode)

    rows = rows_of(recorded("ppo", batch if mode else single, steps=10)[1])
    is_last = rows["obs"][:, 2] == 2
    assert is_last.any() and rows["valid"][is_last].all()
    assert rows["terminated"].tolist() == is_last.tolist()


class ClearedByResets(sims.IsaacCounters):
    """A reset wipes its rows in every tensor that the last step gave."""

    resets_itself, given = False, ()

    def __init__(self):
        super().__init__()
        self.metadata = {"autoreset_mode": "Disabled"}

    def step(self, action):
        obs, *self.given, info = super().step(action)
        return obs, *self.given, info

    def restart(self, mask):
        super().restart(mask)
        for tensor in self.given:
            tensor[mask] = 0


def test_an_episodes_last_step_outlasts_a_reset_that_clears_the_simulators_tensors():
    _, recorder = recorded("ppo", ClearedByResets, steps=40)
    rows = rows_of(recorder)
    index, _, step = rows["obs"].T
    assert_close(rows["reward"], step + 1, 0)
    assert_close(rows["next_obs"][:, 2], step + 1, 0)
    assert rows["ended"].tolist() == (step == 2 + index).tolist()
    assert rows["terminated"].tolist() == ((step == 2 + index) & (index % 2 == 0)).tolist()
    assert {episode.total_reward for episode in recorder.episodes} == {6, 10, 15, 21}


def peak_of_a_rollout(num_envs):
    def train():
        options = {"num_steps": 8, "update_epochs": 1, "total_timesteps": 10**6}
        short_run("ppo", env_fn=lambda: sims.Pendulums(num_envs), **options).learn(8 * num_envs)

    train()  # imports and caches
    return peak_bytes(train, torch.device("cpu"))


def test_ten_times_the_environments_take_at_most_ten_times_the_memory():
    """In a process of its own, since other tests' memory would count."""
    code = f"from {__name__} import peak_of_a_rollout as peak; print(peak(10_240) / peak(1024))"
    ratio = float(python("-c", code).stdout.splitlines()[-1])
    assert 3 < ratio <= 10


def test_a_missing_last_observation_is_said_once(recwarn):
    recorded("ppo", sims.ManiSkillVector), recorded("ppo", sims.IsaacCounters)
    assert sum("no last observation" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("vectorize", ["async", "native"])
def test_vectorized_runs_are_runs_on_the_single_environment(vectorize, tmp_path, recwarn):
    options = {"num_envs": 3, "vectorize": vectorize, "eval_every": 150, "eval_episodes": 1}
    trainer = short_run("ppo", "CartPole-v1", env_kwargs={"max_episode_steps": 9}, **options)
    trainer.learn(150).close()
    assert isinstance(trainer._source.simulator.env, gym.vector.VectorEnv)
    assert 8 <= trainer.mean_return <= 9 and len(trainer.evaluations) == 1
    torchnorm.evaluate(trainer.agent, gym.make("CartPole-v1", max_episode_steps=9), 1)
    assert not [w for w in recwarn if "trained on" in str(w.message)]


def test_images_and_discrete_entries_come_through_a_vector_environment():
    batch = gym.vector.SyncVectorEnv([Camera] * 3, autoreset_mode="SameStep")
    trainer = short_run("ppo", env_fn=lambda: batch).learn(144)
    assert trainer.agent.obs_norm["image"].running_count[0] == 144 * 12 * 12
    assert abs(trainer.agent.obs_norm["velocity"].running_mean[0] - 1e4) < 10


class Asynchronous(gym.vector.SyncVectorEnv):
    is_async = True


@pytest.mark.parametrize(
    "env_fn,options,cause",
    [
        (sims.RawManiSkill, {}, r"ManiSkillVectorEnv\(env\)"),
        (lambda: DummyVecEnv([Camera]), {}, "gym.make_vec"),
        (lambda: Asynchronous([Camera]), {}, "batch_size equal"),
        (lambda: type("Odd", (), {"num_envs": 4})(), {}, "single_observation_space"),
        (sims.IsaacCounters, {"num_envs": 8}, "batch of 4"),
        (sims.IsaacCounters, {"eval_every": 8}, "eval_env_fn"),
        (Camera, {"vectorize": "native"}, "no batched version"),
    ],
)
def test_what_cannot_be_stepped_is_refused_with_what_to_pass(env_fn, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        short_run("ppo", env_fn=env_fn, **options)


def test_a_batch_that_never_resets_itself_is_noticed():
    stuck = type("Stuck", (sims.IsaacCounters,), {"resets_itself": False})
    with pytest.raises(RuntimeError, match="does not reset"):
        recorded("ppo", stuck)
    stuck.metadata = {"autoreset_mode": "Disabled"}
    assert recorded("ppo", stuck)[1].episodes[-1].length >= 3


def test_time_outs_in_a_row_are_no_fault_by_themselves():
    rng = np.random.default_rng(0)

    def env_fn():
        return altered(Camera(), 3, lambda _: rng.random() < 0.3)

    batch = gym.vector.SyncVectorEnv([env_fn] * 2, autoreset_mode="SameStep")
    short_run("ppo", env_fn=lambda: batch, callbacks=[seen := Recorder()]).learn(94)
    assert sum(episode.length == 1 for episode in seen.episodes) > 3


@pytest.mark.parametrize(
    "env_fn", [lambda: sims.Counter(3), sims.IsaacCounters, sims.RslRlCounters]
)
def test_evaluating_on_the_training_environment_leaves_no_false_transition(env_fn):
    env = env_fn()
    trainer, recorder = recorded("ppo", lambda: env, steps=8)
    torchnorm.evaluate(trainer.agent, env, 3)
    with pytest.warns(UserWarning, match="Something else has played"):
        trainer.learn(40)
    rows = rows_of(recorder)
    assert_close(rows["reward"], rows["obs"][:, 2] + 1, 0)
    assert {episode.length - episode.env for episode in recorder.episodes} in ({3}, {6})


def test_a_simulator_needs_only_what_the_manual_lists():
    class Minimal:
        num_envs, metadata = 4, {"autoreset_mode": "Disabled"}
        single_observation_space = sims.IsaacCounters.single_observation_space
        single_action_space = sims.ACTIONS

        def __init__(self):
            inner = sims.RawManiSkill()
            self.step, self.reset = inner.step, inner.reset

    assert recorded("ppo", Minimal)[1].episodes[0].length == 3
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(Minimal()))
    env.reset()
    assert env.step(torch.zeros(4, 1))[1].shape == (4,)


@pytest.mark.parametrize("batched", [False, True])
def test_a_depth_cameras_unsigned_values_are_stored(batched):
    env = sims.IsaacCountersWithFinalObs() if batched else sims.Counter(0)
    space = gym.spaces.Dict({"policy": Box(0, 1000, (3,), np.uint16)})
    setattr(env, "single_observation_space" if batched else "observation_space", space)
    trainer, _ = recorded("sac", lambda: env, steps=100)
    assert trainer._algorithm.storage.data["next_0"][0].tolist() == [0, 0, 1]


def test_a_loosely_typed_single_environment_trains():
    env = altered(sims.Counter(0), 3, lambda truncated: None)
    env.num_envs = 4
    altered(
        env,
        0,
        lambda obs: {"policy": obs["policy"].astype(object) * (np.nan if env.state[1] == 2 else 1)},
    )
    with pytest.warns(RuntimeWarning, match="gave NaN"):
        assert recorded("ppo", lambda: env)[0].skipped_steps == 1


def altered(env, place, change):
    """`env`, with `change` applied to one of the five results of its step."""
    step = env.step
    env.step = lambda a: [change(x) if i == place else x for i, x in enumerate(step(a))]
    return env


@pytest.mark.parametrize("env_fn", [lambda: sims.Counter(0), sims.IsaacCounters])
@pytest.mark.parametrize(
    "place,name", list(enumerate(["observation", "reward", "terminated", "truncated"]))
)
def test_a_wrong_shape_is_named(env_fn, place, name):
    def doubled(x):
        return (
            {k: doubled(v) for k, v in x.items()}
            if place == 0 and isinstance(x, dict)
            else np.stack([x, x], -1)
        )

    with pytest.raises(ValueError, match=f"{name}.* has shape"):
        recorded("ppo", lambda: altered(env_fn(), place, doubled))


@pytest.mark.parametrize("env_fn", [lambda: sims.Counter(0), sims.IsaacCounters])
def test_a_reward_with_a_last_dimension_of_1_is_a_reward(env_fn):
    _, recorder = recorded("ppo", lambda: altered(env_fn(), 1, lambda r: np.array(r)[..., None]))
    assert recorder.episodes[0].total_reward == 6


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("divisor", [1, 255])
def test_only_a_cast_that_loses_values_warns(batched, divisor, recwarn):
    env = sims.IsaacCounters() if batched else sims.Counter(0)
    space = gym.spaces.Dict({"policy": Box(0, 255, (3,), np.uint8)})
    setattr(env, "single_observation_space" if batched else "observation_space", space)
    recorded("ppo", lambda: altered(env, 0, lambda obs: {"policy": obs["policy"] / divisor}))
    assert sum("cast" in str(warning.message) for warning in recwarn) == (divisor > 1)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("place", [0, 1])
def test_nan_in_some_rows_masks_only_those(kind, place):
    env = sims.IsaacCountersWithFinalObs()

    def spoil(x):
        bad = (env.state[:, 0] == 2) & (env.state[:, 2] == 2)
        return (
            {**x, "critic": x["critic"] / ~bad[:, None] * 1}
            if place == 0
            else x.where(~bad, np.nan)
        )

    with pytest.warns(RuntimeWarning, match="gave NaN"):
        trainer, recorder = recorded(kind, lambda: altered(env, place, spoil))
    rows = rows_of(recorder)
    invalid = (~rows["valid"]).view(-1, 4)
    per_episode = [False, True, place == 0, False, False]  # a bad observation spoils two steps
    assert invalid[:, 2].tolist() == (per_episode * 10)[:48] and not invalid[:, [0, 1, 3]].any()
    assert trainer.skipped_steps == invalid.sum()
    assert_statistics(trainer.agent.obs_norm["policy"], rows["obs"][rows["valid"]])
    assert all(tensor.isfinite().all() for tensor in trainer.agent.state_dict().values())


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("env_fn", [lambda: sims.Counter(3), sims.IsaacCountersWithFinalObs])
def test_after_an_exception_no_broken_episode_goes_on(kind, env_fn, tmp_path):
    env, calls = env_fn(), iter(range(1000))
    altered(env, 1, lambda reward: reward + 0 / (next(calls) - 2))
    trainer, recorder = recorded(kind, lambda: env, steps=0, out=tmp_path / "run")
    with pytest.raises(ZeroDivisionError):
        trainer.learn(40)
    with pytest.warns(UserWarning, match="start anew"):
        trainer.learn(2 * trainer.config.num_envs)
    assert recorder.steps[2].obs["policy"][:, 1:].unique(dim=0)[-1, 1] == 0
    if kind == "ppo":
        assert trainer._algorithm.storage.data()["ended"].view(4, -1)[1].all()


def test_the_single_reward_wrapper_skips_the_filler_steps_of_a_pool():
    class Pool(gym.vector.SyncVectorEnv, gym.Env):
        """As envpool is, both kinds at once."""

    env = wrappers.NormalizeReward(Pool([lambda: sims.Counter(0)] * 2))
    env.reset()
    for _ in range(8):
        env.step(np.zeros((2, 1)))
    assert env.return_rms.count == pytest.approx(12, abs=1e-3)


@pytest.mark.parametrize("library", [wrappers, wrappers.vector])
def test_wrappers_take_a_simulator_that_is_no_gym_env_and_its_partial_resets(library):
    inner = library.NormalizeObservation(sims.MjlabCounters())
    env = library.NormalizeReward(inner)
    env.reset()
    env.step(torch.zeros(4, 1))
    obs, _ = env.reset(env_ids=torch.tensor([1]))
    assert obs["policy"].shape == (4, 3)
    assert inner.obs_norm["policy"].running_count[0] == pytest.approx(9, abs=1e-3)
    returns = env.discounted_reward if library is wrappers else env.accumulated_reward
    assert returns.tolist() == [1, 0, 1, 1]
