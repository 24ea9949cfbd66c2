"""The drop-in against skrl's own class, alone and inside skrl's trainer."""

import gymnasium as gym
import onnxruntime
import pytest
import torch
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.resources.preprocessors.torch import RunningStandardScaler as Stock
from skrl.trainers.torch import SequentialTrainer
from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm.adapters.skrl import RunningStandardScaler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def pair(size, device="cpu", **options):
    return RunningStandardScaler(size, device=device, **options), Stock(
        size, device=device, **options
    )


@pytest.mark.parametrize("shape", [(2, 3), (4096, 48), (16, 512, 7), (24, 8, 1)])
@pytest.mark.usefixtures("small_arithmetic")
def test_statistics_and_outputs_are_the_originals(shape, device):
    ours, stock = pair(shape[-1], device, epsilon=0.1, clip_threshold=2.0)
    for step in range(10):
        x = torch.randn(shape, device=device) * 3 + 7 + step
        assert_close(ours(x, train=True), stock(x, train=True))
        assert_close(ours(-x), stock(-x))
        assert_close(ours(x - 10, inverse=True), stock(x - 10, inverse=True))  # clamps first
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-6, atol=0)


def test_a_loaded_state_gives_the_originals_outputs_for_near_constant_features():
    x = torch.randn(4096, 48) * 1e-4 + 0.7
    for source, loaded in (pair(48), pair(48)[::-1]):
        source.current_count.zero_()  # or the starting variance of 1 would hide the rounding
        source(x, train=True)
        source(x.flip(1), train=True)
        loaded.load_state_dict(source.state_dict())
        assert_close(loaded(x), source(x))


def test_none_spaces_gradients_and_earlier_states_are_treated_as_in_the_original():
    ours, stock = pair(gym.spaces.Box(-1, 1, (6, 8)))
    assert ours(None, train=True) is None
    earlier, x = ours.state_dict(), torch.randn(4096, 48) * 4
    ours.eval()(x, train=True)  # skrl looks at `train` alone
    assert (earlier["current_count"], ours.current_count) == (1, 4097)
    stock.load_state_dict(ours.state_dict())
    assert not ours(x.requires_grad_()).requires_grad
    assert_same(*(torch.autograd.grad(n(x, no_grad=False).sum(), x) for n in (ours, stock)))


def test_one_row_or_a_nan_does_not_spoil_the_statistics():
    norm = RunningStandardScaler(2, device="cpu")
    norm(torch.tensor([[4.0, 4.0]]), train=True)
    before = snapshot(norm)
    assert before["running_variance"].tolist() == [4.5, 4.5]
    with pytest.warns(RuntimeWarning, match="NaN"):
        norm(torch.full((3, 2), torch.nan), train=True)
    assert_close(norm.running_variance, before["running_variance"], atol=1e-12)
    assert_same(norm.running_mean, before["running_mean"])


def test_it_traces_and_exports_to_onnx(tmp_path):
    norm, x = RunningStandardScaler(48, device="cpu"), torch.randn(4096, 48) * 3 + 7
    norm(x, train=True)
    policy = torch.nn.Sequential(norm)
    assert_close(torch.jit.trace(policy, x)(x * 2), norm(x * 2))
    torch.onnx.export(
        policy, (x,), tmp_path / "f", input_names=["x"], opset_version=11, dynamo=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "f")
    assert_close(session.run(None, {"x": (x * 2).numpy()})[0], norm(x * 2))


def make_agent(scaler):
    torch.manual_seed(0)
    env = gym.make_vec("Pendulum-v1", 4, "sync")
    env.reset(seed=0)
    env = wrap_env(env, verbose=False)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [16], "activations": "tanh"}]
    models = {
        "policy": gaussian_model(**spaces, device="cpu", network=network, output="ACTIONS"),
        "value": deterministic_model(**spaces, device="cpu", network=network, output="ONE"),
    }
    config = {
        "rollouts": 16,
        "learning_epochs": 2,
        "observation_preprocessor": scaler,
        "observation_preprocessor_kwargs": {"size": env.observation_space, "device": "cpu"},
        "value_preprocessor": scaler,
        "value_preprocessor_kwargs": {"size": 1, "device": "cpu"},
        "experiment": {"write_interval": 0, "checkpoint_interval": 0},
    }
    memory = RandomMemory(memory_size=16, num_envs=4, device="cpu")
    return PPO(models=models, memory=memory, cfg=config, device="cpu", **spaces), env


def trained(scaler):
    agent, env = make_agent(scaler)
    config = {
        "timesteps": 48,
        "headless": True,
        "disable_progressbar": True,
        "close_environment_at_exit": False,
    }
    SequentialTrainer(env=env, agents=agent, cfg=config).train()
    return agent


def act(agent, x):
    agent.enable_training_mode(False)
    return agent.act(x, None, timestep=0, timesteps=0)[1]["mean_actions"]


def test_skrls_trainer_trains_the_same_policy_and_either_loads_the_others_file(tmp_path):
    ours, stock, x = trained(RunningStandardScaler), trained(Stock), torch.randn(20_000, 3)
    assert ours.checkpoint_modules["observation_preprocessor"].current_count == 1 + 48 * 4
    assert_close(act(ours, x), act(stock, x))
    for source, scaler in (ours, Stock), (stock, RunningStandardScaler):
        source.save(str(tmp_path / "agent.pt"))
        loaded, _ = make_agent(scaler)
        loaded.load(str(tmp_path / "agent.pt"))
        assert_close(act(loaded, x), act(source, x))
