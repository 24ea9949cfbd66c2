import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import torchnorm
from tests.support.envs import Camera, wrapped_camera
from tests.support.processes import python
from tests.support.runs import Recorder, saved_state, short_run, state_in
from tests.support.truth import assert_same, snapshot
from torchnorm.envs.record import record_of
from torchnorm.files import archive
from torchnorm.training import resume

HOPPER = "Hopper-v5" if "Hopper-v5" in gym.registry else "Hopper-v4"
RESUME_ALL = """
import pathlib, sys, torch, warnings
from torchnorm.training import resume
torch.set_num_threads(1)
warnings.filterwarnings("error", ".*not exact")
for path in list(pathlib.Path(sys.argv[1]).glob("*.half")):
    resume(path, out=path.with_suffix(".done"), progress=False, device="cpu").learn()
"""


def assert_resumes_exactly(runs, folder, *splits):
    expected = {}
    for name, make in runs.items():
        unbroken, saved_on_the_way = saved_state(make().learn(800), folder / "scratch"), make()
        for split in splits:
            saved_on_the_way.learn(split - saved_on_the_way.steps)
            torchnorm.save(saved_on_the_way, folder / f"{name}-{split}.half")
            assert saved_on_the_way.agent.obs_norm.running_count.all()
            expected[f"{name}-{split}.done"] = unbroken
        saved_on_the_way.learn(800 - splits[-1])
        assert_same(saved_state(saved_on_the_way, folder / "scratch"), unbroken)
    python("-c", RESUME_ALL, folder)
    for name, state in expected.items():
        assert_same(state_in(folder / name), state)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_800_steps_equal_two_halves_also_across_processes(kind, tmp_path):
    runs = {
        f"{env_id}-{n}": lambda env_id=env_id, n=n: short_run(
            kind, env_id, num_envs=n, env_kwargs={"max_episode_steps": 130}
        )
        for env_id in ("Pendulum-v1", HOPPER, *["CartPole-v1"] * (kind == "ppo"))
        for n in (1, 4)
    }
    assert_resumes_exactly(runs, tmp_path, 400, 413)


@pytest.mark.parametrize("kind", ["tqc", "td3"])
def test_tqc_and_td3_resume_exactly_also_when_training_once_per_episode(kind, tmp_path):
    limit = {"env_kwargs": {"max_episode_steps": 130}}
    runs = {
        "steps": lambda: short_run(kind, HOPPER, num_envs=4),
        "episodes": lambda: short_run(kind, "Pendulum-v1", train_every="episode", **limit),
    }
    assert_resumes_exactly(runs, tmp_path, 400)


def test_box2d_resumes_exactly_with_its_whole_history(tmp_path):
    pytest.importorskip("Box2D")

    def make():
        limit = {"max_episode_steps": 70}
        return short_run("sac", "BipedalWalkerHardcore-v3", whole_history=True, env_kwargs=limit)

    assert_resumes_exactly({"walker": make}, tmp_path, 400)


@pytest.mark.parametrize("split", [0, 1, 48])
def test_own_environment_resumes_exactly_despite_checkpoints_and_evaluations(split, tmp_path):
    quiet = short_run("ppo", env_fn=wrapped_camera).learn(100)
    busy = {"out": tmp_path / "run", "checkpoint_every": 13, "eval_every": 30, "eval_episodes": 1}
    short_run("ppo", env_fn=wrapped_camera, **busy).learn(split)
    resumed = resume(tmp_path / "run", env_fn=wrapped_camera, progress=False, device="cpu")
    resumed.learn(100 - split)
    assert_same(resumed.agent.state_dict(), quiet.agent.state_dict())
    assert [step for step, _ in resumed.evaluations] == [30, 60, 90]


class Skip(gym.Wrapper):
    def __init__(self, env, skip):
        super().__init__(env)
        self._skip = skip


@pytest.mark.parametrize("env_fn", [None, lambda: Skip(gym.make("Pendulum-v1"), 2)])
def test_another_environment_is_never_silent(env_fn, tmp_path):
    trainer = short_run(
        "ppo", env_fn=lambda: Skip(gym.make("Pendulum-v1"), 4), out=tmp_path / "run"
    )
    trainer.learn(5)
    with pytest.raises(ValueError, match=r"trained on Pendulum-v1.* in Skip\(skip=4\)"):
        resume(tmp_path / "run", env_fn=env_fn)
    with pytest.warns(UserWarning, match="trained on"):
        resume(tmp_path / "run", env_fn=env_fn, allow_other_env=True)
    with pytest.warns(UserWarning, match="trained on"):
        torchnorm.evaluate(torchnorm.load(tmp_path / "run"), env_fn or "Pendulum-v1", 1)


class Unseeded(Camera):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def test_an_environment_that_does_not_repeat_says_so_and_starts_anew(tmp_path):
    short_run("ppo", env_fn=Unseeded, out=tmp_path / "run").learn(20)
    with pytest.warns(UserWarning, match="did not return to the saved state"):
        trainer = resume(tmp_path / "run", env_fn=Unseeded, progress=False)
    assert trainer._algorithm.storage.data()["ended"][19]
    assert trainer.learn(40).steps == 60


@pytest.mark.filterwarnings("ignore:.*not exact")
def test_a_format_1_run_saved_before_learning_starts_takes_its_remaining_random_steps(tmp_path):
    stored = Path(__file__).parents[1] / "data" / "format_1" / "sac_trainer.pt"
    content = torch.load(stored, weights_only=True)
    del content["checksum"]
    content["trainer"]["config"]["learning_starts"] = 130  # the run is at step 100
    content["trainer"]["untrained_steps"] = 0
    torch.save({**content, "checksum": archive._checksum(content)}, tmp_path / "run")
    trainer = resume(tmp_path / "run", callbacks=[seen := Recorder()], progress=False, device="cpu")
    trainer.agent.actor.layers[-1].bias.data[0] = 1e3  # the policy now gives the upper bound
    before = snapshot(trainer.agent.critic)
    assert_same(snapshot(trainer.learn(35).agent.critic), before)
    assert [step.action.item() == 2 for step in seen.steps] == [False] * 30 + [True] * 5
    assert trainer.learn(1)._algorithm.counts["updates"] == 2  # train_every is 7


def test_resuming_without_replay_says_what_it_costs(tmp_path):
    short_run("sac", "Pendulum-v1", save_replay=False, out=tmp_path / "run").learn(100)
    with pytest.warns(UserWarning, match="no replay buffer.*100 new steps"):
        trainer = resume(tmp_path / "run", progress=False)
    algorithm, before = trainer._algorithm, snapshot(trainer.agent.actor)
    assert_same(snapshot(trainer.learn(99).agent.actor), before)
    assert (algorithm.storage.size, algorithm.counts["random_steps"]) == (99, 0)


class Signalling(gym.Wrapper):
    number, countdown = 0, 0

    def step(self, action):
        Signalling.countdown -= 1
        if Signalling.countdown == 0:
            os.kill(os.getpid(), Signalling.number)
        return self.env.step(action)


@pytest.mark.parametrize(
    "number,effect",
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_signals_save_an_exact_file_and_then_take_effect(number, effect, tmp_path, heeded_signals):
    def env_fn():
        return Signalling(gym.make("Pendulum-v1"))

    Signalling.number, Signalling.countdown, handler = number, 70, signal.getsignal(number)
    with pytest.raises(effect):
        short_run("ppo", env_fn=env_fn, out=tmp_path / "run").learn()
    assert signal.getsignal(number) == handler
    resumed = resume(tmp_path / "run", env_fn=env_fn, progress=False, device="cpu")
    assert resumed.steps == 70
    unbroken = short_run("ppo", env_fn=env_fn).learn(100)
    assert_same(resumed.learn(30).agent.state_dict(), unbroken.agent.state_dict())


def test_saving_a_million_hopper_steps_needs_little_memory_and_an_empty_buffer_little_disk(
    tmp_path,
):
    code = """
import json, os, resource, sys, torchnorm
from torchnorm.training import SAC
trainer = SAC(sys.argv[2], hidden_sizes=(8,), progress=False, device="cpu").learn(50)
torchnorm.save(trainer, sys.argv[1])
small, storage = os.path.getsize(sys.argv[1]), trainer._algorithm.storage
for column in storage.data.values():
    column.fill_(1)
storage.size.fill_(storage.capacity - 1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
torchnorm.save(trainer, sys.argv[1])
extra = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
print(json.dumps([small, os.path.getsize(sys.argv[1]), extra]))
"""
    small, full, extra_memory = json.loads(python("-c", code, tmp_path / "run", HOPPER).stdout)
    assert small < 100_000
    assert full > 180_000_000
    assert extra_memory < full / 4


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("part", ["actor.layers.0", "critic"])
def test_fixed_weights_stay_fixed_across_a_resume(kind, part, tmp_path):
    trainer = short_run(kind, "Pendulum-v1", out=tmp_path / "run")
    before = snapshot(trainer.agent.get_submodule(part).requires_grad_(False))
    trainer.learn(100)
    resumed = resume(tmp_path / "run", progress=False, device="cpu").learn(100)
    assert_same(snapshot(resumed.agent), snapshot(trainer.learn(100).agent))
    assert_same(snapshot(resumed.agent.get_submodule(part)), before)


def test_one_environment_object_can_train_and_resume_but_not_also_evaluate(tmp_path):
    env = gym.make("Pendulum-v1")
    env.close = lambda: pytest.fail("the training environment was closed")
    with pytest.raises(ValueError, match="new environment each time"):
        short_run("ppo", env_fn=lambda: env, eval_every=10)
    short_run("ppo", env_fn=lambda: env, out=tmp_path / "run").learn(10)
    assert resume(tmp_path / "run", env_fn=lambda: env, progress=False).learn(5).steps == 15


@pytest.mark.parametrize(
    "one,other",
    [([1, 2], [1, 3]), (Path("a.xml"), Path("b.xml")), (signal.SIGINT, signal.SIGTERM)],
)
def test_arguments_of_any_plain_kind_tell_environments_apart(one, other):
    record = record_of(Skip(Camera(), one))
    assert record == record_of(Skip(Camera(), one)) != record_of(Skip(Camera(), other))


def test_a_time_limit_inside_a_wrapper_differs_from_one_outside():
    limit = gym.wrappers.TimeLimit
    assert record_of(limit(Skip(Camera(), 4), 9)) != record_of(Skip(limit(Camera(), 9), 4))


def test_a_refused_resume_leaves_the_given_agent_alone(tmp_path):
    short_run("ppo", "Pendulum-v1", out=tmp_path / "run").learn(48)
    agent = short_run("ppo", "Pendulum-v1", seed=1).agent
    with pytest.raises(ValueError, match="learning_rate"):
        resume(tmp_path / "run", agent=agent, learning_rate=-1)
    assert not agent.obs_norm.running_count.any()
