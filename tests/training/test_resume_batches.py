"""Resuming with batches, own networks, compiling, and changed settings."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support import simulators as sims
from tests.support.envs import Camera
from tests.support.runs import TRAINERS, Recorder, saved_state, short_run
from tests.support.truth import assert_close, assert_same
from torchnorm.agents import PPOAgent
from torchnorm.training import algorithm, resume

pytestmark = pytest.mark.filterwarnings("error:.*not exact")
QUIET = {"progress": False, "device": "cpu"}


@pytest.fixture
def compiling(monkeypatch):
    """Acting is compiled too, as on a GPU."""
    torch.compiler.reset()
    monkeypatch.setattr(algorithm, "LEAST_ENVS_TO_COMPILE", 0)


def traces_gradients():
    """Older versions of torch end the graph where a loss's gradient is taken."""
    return hasattr(torch._dynamo.config, "trace_autograd_ops")


def with_dropout(kind):
    torch.manual_seed(3)
    encoder = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
    spaces = sims.Pendulums.single_observation_space, sims.Pendulums.single_action_space
    extras = {"normalize_value": True} if kind == "ppo" else {}
    return TRAINERS[kind].ALGORITHM.AGENT(*spaces, hidden_sizes=(16, 16), encoder=encoder, **extras)


def assert_halves_equal_the_whole(kind, env_fn, path, agent_fn=lambda: None, **options):
    whole = short_run(kind, env_fn=env_fn, agent=agent_fn(), **options).learn(480)
    torch.manual_seed(99)  # the run must not depend on this
    short_run(kind, env_fn=env_fn, agent=agent_fn(), out=path, **options).learn(268)
    resumed = resume(path, env_fn=env_fn, agent=agent_fn(), **QUIET).learn(212)
    assert_same(saved_state(resumed, path), saved_state(whole, path))
    return whole


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_simulator_with_a_state_resumes_exactly_with_dropout(kind, tmp_path):
    assert_halves_equal_the_whole(
        kind, lambda: sims.SavedPendulums(4), tmp_path / "run", lambda: with_dropout(kind)
    )


@pytest.mark.parametrize(
    "kind", ["ppo", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sac", "tqc", "td3"))]
)
def test_a_compiled_run_resumes_exactly_with_dropout(kind, tmp_path, compiling):
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert_halves_equal_the_whole(
        kind,
        lambda: sims.SavedPendulums(4),
        tmp_path / "run",
        lambda: with_dropout(kind),
        compile=True,
    )
    if traces_gradients():
        assert not counters["graph_break"]
        assert counters["stats"]["unique_graphs"] == {"ppo": 4, "td3": 4}.get(kind, 3)


@pytest.mark.parametrize("kind", TRAINERS)
def test_compiled_and_eager_runs_agree(kind, monkeypatch, compiling):
    """Traced, with the backward graph, but without the slow step of generating code."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: real(f, backend="aot_eager", fullgraph=traces_gradients())
    )
    eager, compiled = (
        short_run(kind, env_fn=lambda: sims.SavedPendulums(4), compile=flag).learn(200).agent
        for flag in (False, True)
    )
    for name, expected in eager.state_dict().items():
        assert_close(compiled.state_dict()[name], expected, 1e-4)


@pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="needs gymnasium 1.1")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environment_resumes_exactly_with_its_whole_history(mode, tmp_path):
    def env_fn():
        return gym.make_vec("CartPole-v1", 4, "sync", vector_kwargs={"autoreset_mode": mode})

    assert_halves_equal_the_whole("ppo", env_fn, tmp_path / "run", whole_history=True)


class Curriculum(Camera):
    """Its episodes depend on all earlier ones, and not on the seed."""

    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def get_state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "steps": np.int64(self.steps)}

    def set_state_dict(self, state):
        self.np_random.bit_generator.state, self.steps = state["rng"], state["steps"]


def test_a_single_environment_comes_back_through_its_own_state(tmp_path):
    assert_halves_equal_the_whole("ppo", Curriculum, tmp_path / "run")


class Fading(gym.Wrapper):
    """Its rewards depend on a count that the state of the environment inside does not hold."""

    steps_taken = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps_taken += 1
        return obs, reward / self.steps_taken, *rest


class SavedCounters(sims.IsaacCountersWithFinalObs):
    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("inner", [Curriculum, SavedCounters])
def test_an_own_state_is_not_taken_to_cover_the_wrappers_around_it(inner, tmp_path):
    short_run("ppo", env_fn=inner, out=tmp_path / "bare").learn(41)
    resume(tmp_path / "bare", env_fn=inner, **QUIET)
    short_run("ppo", env_fn=lambda: Fading(inner()), out=tmp_path / "wrapped").learn(41)
    with pytest.warns(UserWarning, match="not exact.*did not return"):
        resume(tmp_path / "wrapped", env_fn=lambda: Fading(inner()), **QUIET)


class SeedsTorch(Camera):
    def reset(self, *, seed=None, options=None):
        torch.manual_seed(seed)
        return super().reset(seed=seed)

    def look(self):
        return {**super().look(), "velocity": torch.randn(2).numpy()}


@pytest.mark.parametrize("dropout", [False, True])
def test_an_environment_that_seeds_torch_itself_resumes_exactly(dropout, tmp_path):
    def agent_fn():
        torch.manual_seed(0)
        spaces = Camera().observation_space, Camera().action_space
        agent = PPOAgent(*spaces, hidden_sizes=(16, 16), normalize_value=True)
        agent.actor.layers.insert(1, nn.Dropout(0.2))
        return agent

    assert_halves_equal_the_whole(
        "ppo", SeedsTorch, tmp_path / "run", agent_fn if dropout else lambda: None
    )


def test_a_simulator_that_is_a_module_is_not_taken_to_have_a_state(tmp_path):
    class Learned(sims.Pendulums, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            super().__init__(4)

    short_run("ppo", env_fn=Learned, out=tmp_path / "run").learn(20)
    with pytest.warns(UserWarning, match="did not return"):
        first = resume(tmp_path / "run", env_fn=Learned, out=tmp_path / "again", **QUIET).learn(0)
    second = resume(tmp_path / "again", env_fn=Learned, **QUIET)
    assert_same(second.learn(200).agent.state_dict(), first.learn(200).agent.state_dict())


def test_a_state_that_no_file_can_hold_is_left_out_with_a_warning(tmp_path):
    odd = type("Odd", (Curriculum,), {"get_state_dict": lambda self: object()})
    with pytest.warns(UserWarning, match="own state is not saved"):
        short_run("ppo", env_fn=odd, out=tmp_path / "run").learn(5)
    assert torchnorm.load(tmp_path / "run").reward_norm.running_count == 5


def test_a_batch_without_a_state_says_so_and_plays_new_episodes(tmp_path):
    first, second = Recorder(), Recorder()
    options = {"env_fn": lambda: sims.Pendulums(4), "out": tmp_path / "run"}
    short_run("ppo", callbacks=[first], **options).learn(20)
    with pytest.warns(UserWarning, match="not exact.*did not return.*state_dict"):
        trainer = resume(tmp_path / "run", callbacks=[second], **options, **QUIET)
    assert trainer._algorithm.storage.data()["ended"][-4:].all()
    trainer.learn(4)
    assert not torch.equal(second.steps[0].obs, first.steps[0].obs)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("batched", [False, True])
def test_another_number_of_environments_keeps_all_but_the_rollout(kind, batched, tmp_path):
    def envs(count):
        if batched:
            return {"env_fn": lambda: sims.SavedPendulums(count)}
        return {"env_id": "Pendulum-v1", "num_envs": count}

    before = short_run(kind, out=tmp_path / "run", **envs(2)).learn(110)
    with pytest.warns(UserWarning, match="not exact.* 2 environment.*now has 1 with 5"):
        trainer = resume(tmp_path / "run", **envs(5), **QUIET)
    assert_same(trainer.agent.state_dict(), before.agent.state_dict())
    assert_same(trainer._algorithm.state_dict(), before._algorithm.state_dict())
    assert trainer._algorithm.storage.saved()[1] == (110 if kind == "sac" else 0)
    assert trainer.learn(250).agent.reward_norm.running_count == 360


def test_a_resume_takes_a_new_learning_rate_and_new_periods(tmp_path):
    short_run("ppo", "CartPole-v1", anneal_lr=False, out=tmp_path / "run").learn(50)
    changes = {"learning_rate": 0.01, "eval_every": 40, "checkpoint_every": 7}
    trainer = resume(tmp_path / "run", callbacks=[seen := Recorder()], **changes, **QUIET).learn(50)
    assert seen.metrics[0]["charts/learning_rate"] == 0.01
    assert [step for step, _ in trainer.evaluations] == [
        80
    ] and trainer.config.checkpoint_every == 7


def test_a_resume_says_when_it_stops_logging_or_computes_elsewhere(tmp_path):
    trainer = short_run("ppo", "CartPole-v1", log_dir=tmp_path / "logs").learn(5)
    trainer._algorithm.device = torch.device("cuda")
    torchnorm.save(trainer, tmp_path / "run")
    with pytest.warns(UserWarning) as caught:
        resume(tmp_path / "run", **QUIET)
    assert "device 'cuda' is now 'cpu'" in str(caught[0].message)
    assert "logs nowhere" in str(caught[1].message)


def test_a_run_that_torch_saved_again_is_refused_by_its_cause(tmp_path):
    short_run("sac", "Pendulum-v1", out=tmp_path / "run").learn(40)
    torch.save(torch.load(tmp_path / "run"), tmp_path / "copy")
    with pytest.raises(torchnorm.CheckpointError, match="transitions are missing"):
        resume(tmp_path / "copy", **QUIET)


def test_a_batched_run_that_goes_on_in_single_environments_says_so(tmp_path):
    short_run("ppo", env_fn=lambda: gym.make_vec("CartPole-v1", 4), out=tmp_path / "run").learn(40)
    with pytest.warns(UserWarning, match="used a batched environment.*env_fn="):
        assert resume(tmp_path / "run", **QUIET).learn(40).steps == 80
