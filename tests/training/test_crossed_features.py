"""Each kind of observation, from each kind of source, through all that is done with a file."""

import contextlib
import functools
import multiprocessing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import torchnorm
from tests.support.runs import as_tensors, observations, short_run
from tests.support.truth import assert_close, assert_same
from torchnorm.training import resume

VECTOR = Box(90, 110, (3,))
OBSERVATIONS = {
    "Box": (VECTOR, {}),
    "Dict": (Dict(b=VECTOR, a=Discrete(3, start=1)), {}),
    "Dict with keys": (
        Dict(b=VECTOR, a=Box(0, 1, (2,))),
        {"actor_keys": ["b"], "critic_keys": ["a"]},
    ),
    "image": (Box(0, 255, (8, 8, 3), np.uint8), {}),
}


class Samples(gym.Env):
    """Samples of a space, decided by the episode's seed."""

    def __init__(self, space, actions=None):
        self.observation_space, self.action_space = space, actions or Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def step(self, action):
        self.time += 1
        return self.look(), float(np.sum(action)), False, self.time == 7, {}


def vector(space):
    same_step = gym.vector.AutoresetMode.SAME_STEP
    return gym.vector.SyncVectorEnv([lambda: Samples(space)] * 2, autoreset_mode=same_step)


class TensorSamples:
    num_envs, device = 2, "cpu"

    def __init__(self, space):
        self.inner = vector(space)
        self.single_observation_space, self.single_action_space = space, Box(-1, 1, (1,))

    def reset(self, *, seed=None):
        return as_tensors(self.inner.reset(seed=seed)[0]), {}

    def step(self, action):
        return *map(as_tensors, self.inner.step(action.numpy())[:4]), {}


SOURCES = {
    "serial": (Samples, {"num_envs": 2}),
    "async": (Samples, {"num_envs": 1, "vectorize": "async", "whole_history": True}),
    "vector": (vector, {"whole_history": True}),
    "tensor": (TensorSamples, {"whole_history": True}),
}


def assert_resumes_exactly(kind, env_fn, path, **options):
    """It stops in mid-rollout and mid-episode. Returns the agent in the file."""
    options |= {"num_steps": 8, "num_minibatches": 2} if kind == "ppo" else {"learning_starts": 8}
    with contextlib.closing(short_run(kind, env_fn=env_fn, **options)) as whole:
        torchnorm.save(whole.learn(22), path)
        whole.learn(18)
    with contextlib.closing(resume(path, env_fn=env_fn, progress=False, device="cpu")) as rest:
        assert_same(rest.learn(18).agent.state_dict(), whole.agent.state_dict())
    return torchnorm.load(path)


@pytest.mark.filterwarnings("error:.*(not exact|no probe)", "ignore:.*no last observation")
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_a_file_resumes_evaluates_verifies_and_exports(observation, source, tmp_path):
    (space, keys), (make, options) = OBSERVATIONS[observation], SOURCES[source]
    env_fn, path = functools.partial(make, space), tmp_path / "run.pt"
    agent = assert_resumes_exactly("ppo", env_fn, path, **keys, **options)

    assert torchnorm.evaluate(agent, env_fn, 2).lengths == [7, 7]

    report = torchnorm.verify(path, env_fn)
    assert report.ok and "recorded actions" in report.passed[0]
    assert (source == "serial") != any("cannot be replayed" in text for text in report.unchecked)

    torchnorm.export(agent, tmp_path / "policy.pt")
    obs = observations(Samples(space), 5)
    inputs = as_tensors({"b": obs["b"]} if keys else obs)
    exported = torch.jit.load(tmp_path / "policy.pt")
    assert_close(exported(inputs if isinstance(obs, dict) else inputs.float()), agent.act(obs))


def test_workers_may_be_spawned_as_on_windows_and_macos(request, tmp_path):
    multiprocessing.set_start_method("spawn", force=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(None, force=True))
    env_fn = functools.partial(Samples, OBSERVATIONS["Dict"][0])
    assert_resumes_exactly("ppo", env_fn, tmp_path / "run.pt", **SOURCES["async"][1])


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SPACES = [
    *(Box(0, 100, (2,), dtype) for dtype in ["float16", "float32", "float64", *INTEGERS]),
    *(MultiDiscrete([2, 3], dtype=dtype) for dtype in INTEGERS),
    *(Box(0, 1, (2,), bool), Box(0, 1, ()), MultiBinary([2, 2]), Discrete(3, start=-1)),
]
ACTIONS = [
    *(Box(-1, 1, shape, dtype) for dtype in ("float16", "float64") for shape in ((), (2, 1))),
    *(MultiDiscrete([2, 3], dtype=dtype) for dtype in INTEGERS),
]


@pytest.mark.filterwarnings("error:.*(not exact|no probe)")
@pytest.mark.parametrize("vectorize", ["serial", "vector"])
@pytest.mark.parametrize(
    "space,actions", [*((s, None) for s in SPACES), *((VECTOR, a) for a in ACTIONS)], ids=str
)
def test_a_run_resumes_whatever_its_spaces_dtypes(space, actions, vectorize, tmp_path):
    def batch():
        return gym.vector.SyncVectorEnv([lambda: Samples(space, actions)] * 2)

    env_fn = batch if vectorize == "vector" else functools.partial(Samples, space, actions)
    for kind in ["ppo", "sac"][: 1 if isinstance(actions, MultiDiscrete) else 2]:
        assert_resumes_exactly(kind, env_fn, tmp_path / "run.pt", whole_history=True)


def awkward_state():
    table = torch.arange(24.0).view(2, 3, 4)
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.complex64]
    layouts = [
        *(table[0, 0, 0], table[:0], table[:, :0], table.mT, table[..., ::2], table[1:, 1:]),
        *(table[0, :1, 1], table[0, 0, ::9], table[0, 0, :1].expand(5), table.flatten()[3:4]),
        table[None].contiguous(memory_format=torch.channels_last),
    ]
    tensors = [tensor.to(dtype) for tensor in layouts for dtype in dtypes] + layouts
    odd = [
        table.cfloat().add(1j).conj(),
        table.cfloat().add(1j).conj().imag,
        table.clone().requires_grad_(),
    ]
    arrays = [table.numpy().T, np.zeros((0, 2)), np.array(1.5), np.arange(4, dtype=">i2")[::-1]]
    return [*tensors, *odd, *arrays, np.float16(2), np.bool_(True), np.array([1j])]


class WithState(Samples):
    loaded = None

    def state_dict(self):
        return {"values": awkward_state()}

    def load_state_dict(self, state):
        WithState.loaded = state["values"]


@pytest.mark.filterwarnings("error:.*(not exact|not saved)")
def test_an_environments_state_comes_back_whatever_its_shapes_and_layouts(tmp_path):
    assert_resumes_exactly("ppo", lambda: WithState(VECTOR), tmp_path / "run.pt")
    assert_same(WithState.loaded, awkward_state())
