"""What is assumed of a batch is checked against what it does."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest

from tests.support.runs import Recorder, short_run
from tests.support.truth import assert_same
from torchnorm.wrappers import vector

SPACE = gym.spaces.Box(-9, 9, (1,))


class Clock(gym.Env):
    """It counts to 3 in one array."""

    observation_space = action_space = SPACE

    def __init__(self):
        self.time = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.time[:] = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, False, self.time[0] == 3, {}


def transitions(steps, **options):
    with contextlib.closing(short_run("ppo", callbacks=[seen := Recorder()], **options)) as trainer:
        trainer.learn(steps)
    return [(int(s.obs[0]), int(s.next_obs[0]), bool(s.valid[0])) for s in seen.steps]


COUNTING = [(0, 1, True), (1, 2, True), (2, 3, True)] * 2


def test_workers_keep_the_last_observation_of_an_environment_that_reuses_its_array():
    assert transitions(6, env_fn=Clock, vectorize="async") == COUNTING


def test_a_users_own_workers_that_overwrite_it_get_a_warning():
    envs = gym.vector.AsyncVectorEnv([Clock], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with pytest.warns(RuntimeWarning, match="return a copy"):
        transitions(18, env_fn=lambda: envs)


def simulator(base, resets_at_once=True, gives_final_obs=True):
    class Simulator(base):
        num_envs, single_observation_space, single_action_space = 1, SPACE, SPACE
        metadata = {}  # noqa: RUF012

        def reset(self, *, seed=None, options=None):
            self.time = np.zeros((1, 1), np.float32)
            return self.time, {}

        def step(self, action):
            final = (self.time + 1) % 4
            is_over = final[:, 0] == 3
            self.time = final * (not (resets_at_once and is_over[0]))
            info = {"final_obs": final} if gives_final_obs else {}
            return self.time, 1.0 * (final[:, 0] > 0), is_over & False, is_over, info

    return Simulator


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("base", [object, gym.vector.VectorEnv])
def test_last_observations_show_that_a_simulator_resets_at_once(base):
    assert transitions(6, env_fn=simulator(base)) == COUNTING


def test_so_they_do_to_the_reward_wrapper():
    rewards = []
    for base in object, gym.vector.VectorEnv:
        (env := vector.NormalizeReward(simulator(base)())).reset()
        rewards.append([env.step(None)[1] for _ in range(8)])
    assert_same(*rewards)


@pytest.mark.filterwarnings("ignore:.*no last observation")
@pytest.mark.parametrize(
    "base,resets_at_once,advice",
    [
        (gym.vector.VectorEnv, True, "SameStep"),
        (object, False, "NextStep"),
        (gym.vector.VectorEnv, False, None),
        (object, True, None),
    ],
)
def test_rewards_after_an_end_show_a_wrong_assumption(base, resets_at_once, advice, recwarn):
    transitions(100, env_fn=simulator(base, resets_at_once, gives_final_obs=False))
    messages = [str(w.message) for w in recwarn if "is assumed" in str(w.message)]
    assert [f'"{advice}"' in message for message in messages] == [True] * bool(advice)


class Hiccup(Clock):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 9:
            raise OSError("hiccup")
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_learn_can_be_called_again_after_a_worker_raised():
    with contextlib.closing(short_run("ppo", env_fn=Hiccup, vectorize="async")) as run:
        with pytest.raises(OSError, match="hiccup"):
            run.learn(12)
        with pytest.warns(UserWarning, match="start anew"):
            assert run.learn(4).steps == 12
        worker = run._source.simulator.core.processes[0]
        worker.terminate()  # as at the program's exit, which would hang if it were ignored
        worker.join(10)
        assert not worker.is_alive()
        run._source.simulator.recover()
