"""The drop-in against rsl_rl's own class, alone and inside rsl_rl's runners."""

import concurrent.futures
import copy
import pickle

import onnx
import onnxruntime
import pytest
import torch
from rsl_rl import modules, runners
from rsl_rl.utils import resolve_callable
from tensordict import TensorDict

from tests.support.processes import LOOPBACK, python
from tests.support.truth import assert_close, assert_same, snapshot, two_pass
from torchnorm.adapters.rsl_rl import EmpiricalNormalization, replace_normalizers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

OURS, STOCK = "torchnorm.adapters.rsl_rl:MLPModel", "MLPModel"
RANK = """
import sys, torch, torch.distributed as dist
from rsl_rl import modules
from torchnorm.adapters.rsl_rl import EmpiricalNormalization
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
norms = EmpiricalNormalization(3, until=60), modules.EmpiricalNormalization(3, until=60)
for x in torch.load(f"{folder}/batches.pt")[rank]:
    for norm in norms:
        norm.update(x)
torch.save([norm.state_dict() for norm in norms], f"{folder}/{rank}.pt")
dist.destroy_process_group()
"""


def test_every_model_has_a_drop_in_that_shows_when_it_is_printed():
    obs = TensorDict(state=torch.randn(4, 3), camera=torch.randn(4, 1, 8, 8), batch_size=[4])
    cnn = {"cnn_cfg": {"output_channels": [2], "kernel_size": 3}}
    for name, groups, more in ("MLP", [], {}), ("RNN", [], {}), ("CNN", ["camera"], cnn):
        kind = resolve_callable(f"torchnorm.adapters.rsl_rl:{name}Model")
        model = kind(obs, {"a": ["state", *groups]}, "a", 2, [4], obs_normalization=True, **more)
        model.update_normalization(obs)
        assert "fused by torchnorm" in str(model) and model(obs).shape == (4, 2)
        assert_close(model.obs_normalizer.mean, obs["state"].mean(0))


def test_replacing_keeps_statistics_settings_modes_and_sharing():
    stock, x = modules.EmpiricalNormalization(3, eps=0.1, until=99), batch(9)
    stock.update(x)
    model = replace_normalizers(torch.nn.Sequential(stock, torch.nn.Sequential(stock)).eval())
    ours = model[0]
    assert type(ours) is EmpiricalNormalization and ours is model[1][0]
    assert (ours.until, ours.training, ours.count.dtype) == (99, False, torch.int64)
    assert_same(ours(x), stock(x))
    with pytest.warns(UserWarning, match="holds no normalizer"):
        replace_normalizers(torch.nn.Linear(1, 1))


def batch(rows, shape=(3,)):
    return torch.randn(rows, *shape) * 3 + 7


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("shape", "rows"), [((3,), 1), ((48,), 4096), ((2, 5), 4096), ((), 50)])
@pytest.mark.usefixtures("small_arithmetic")
def test_statistics_and_outputs_are_the_originals(shape, rows, device):
    ours = EmpiricalNormalization(list(shape), eps=0.1).to(device)
    stock = modules.EmpiricalNormalization(list(shape), eps=0.1).to(device)
    for step in range(10):
        x = batch(rows, shape).to(device) + step
        with torch.inference_mode(step % 2 == 0):
            ours.update(x)
            stock.update(x)
            assert_same_numbers(ours(x * 5), stock(x * 5))  # no clip
            assert_close(ours(x), stock(x))
    assert_same_numbers(ours.state_dict(), stock.state_dict())
    assert_close(ours.inverse(x / 10), stock.inverse(x / 10))


def test_eval_mode_and_until_stop_the_learning():
    norm = EmpiricalNormalization(3, until=15)
    norm.eval().update(batch(10))
    assert norm.count == 0
    for _ in range(3):
        norm.train().update(batch(10))
    assert norm.count == 20


@pytest.mark.parametrize("until", [0, 1, 19, 20, 21])
def test_until_stops_at_the_very_batch_where_the_original_stops(until):
    ours, stock = (
        kind(3, until=until) for kind in (EmpiricalNormalization, modules.EmpiricalNormalization)
    )
    for x in batch(40).split(10):
        ours.update(x)
        stock.update(x)
        assert_same_numbers(ours.state_dict(), stock.state_dict())


def test_writes_into_buffers_and_eps_reach_the_fused_pass():
    norm, x = EmpiricalNormalization(48), batch(4096, (48,))
    norm(x)
    norm.state_dict()["_mean"].fill_(7)  # as rsl_rl broadcasts
    norm._std.data.fill_(2)
    norm.eps = 1.0
    for each in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert_close(each(x), (x - 7) / 3)


def test_gradients_and_other_dtypes_are_the_originals():
    ours, stock, x = (
        EmpiricalNormalization(48),
        modules.EmpiricalNormalization(48),
        batch(4096, (48,)),
    )
    ours.update(x)
    stock.load_state_dict(ours.state_dict())
    gradients = [torch.autograd.grad(n(x.requires_grad_()).sum(), x) for n in (ours, stock)]
    assert_same(*gradients)
    for dtype in (torch.float64, torch.bfloat16):
        assert_same(ours(x.detach().to(dtype)), stock(x.detach().to(dtype)))
        assert_same(*(copy.deepcopy(n).to(dtype)(x.detach()) for n in (ours, stock)))


def test_a_nan_stays_out_of_the_statistics():
    norm, x = EmpiricalNormalization(3), batch(20)
    x[4, 1] = torch.nan
    with pytest.warns(RuntimeWarning, match="kept 1 NaN"):
        norm.update(x)
    mean, var, _ = two_pass(x)
    assert_close(norm.mean, mean)
    assert_close(norm.std, var**0.5)
    before = snapshot(norm)
    norm.update(x[:0])
    assert_same(snapshot(norm), before)


@pytest.mark.filterwarnings("error")
def test_constant_features_give_zeros_and_no_warning():
    norm, x = EmpiricalNormalization(48), torch.full((4096, 48), 3.0)
    for rows in (4096, 2048):
        norm.update(x[:rows])
        assert not norm(x[:rows]).any()


def test_it_compiles_into_one_graph():
    norm, x = EmpiricalNormalization(48), batch(4096, (48,))
    norm.update(x)
    assert_close(torch.compile(norm, backend="eager", fullgraph=True)(x), norm(x))


def test_two_ranks_end_with_equal_statistics_which_are_the_originals(tmp_path):
    batches = [[batch(rows) + rank for _ in range(4)] for rank, rows in enumerate((5, 20))]
    torch.save(batches, tmp_path / "batches.pt")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda rank: python("-c", RANK, rank, tmp_path, env=LOOPBACK, timeout=300), (0, 1)
            )
        )
    (ours, stock), (other_rank, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_same(ours, other_rank)
    assert_same_numbers(ours, stock)
    assert ours["count"] == 75


class Simulator:
    """rsl_rl's `VecEnv`: reach a goal that is far from 0."""

    num_envs, num_actions, max_episode_length, device = 64, 3, 100, "cpu"

    def __init__(self):
        self.cfg, self.position = {}, batch(self.num_envs)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)

    def get_observations(self):
        return TensorDict(policy=self.position.clone(), batch_size=[self.num_envs])

    def step(self, actions):
        self.position = self.position + 0.1 * actions
        rewards = -(self.position - 7).norm(dim=1)
        return self.get_observations(), rewards, torch.zeros(self.num_envs, dtype=torch.long), {}


def make_runner(class_name):
    torch.manual_seed(0)
    model = {"class_name": class_name, "hidden_dims": [16], "obs_normalization": True}
    config = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 2},
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    return runners.OnPolicyRunner(Simulator(), config)


def trained(class_name):
    runner = make_runner(class_name)
    runner.learn(3)
    return runner


def act(runner, x):
    return runner.get_inference_policy()(TensorDict(policy=x, batch_size=[len(x)]))


def test_rsl_rls_runner_trains_the_same_policy_and_either_loads_the_others_file(tmp_path):
    ours, stock, x = trained(OURS), trained(STOCK), batch(20_000)
    assert type(ours.alg.critic.obs_normalizer) is EmpiricalNormalization
    assert ours.alg.actor.obs_normalizer.count == 3 * 8 * 64
    assert_close(act(ours, x), act(stock, x))
    for source, class_name in (ours, STOCK), (stock, OURS):
        torch.save({**source.alg.save(), "iter": 3, "infos": None}, tmp_path / "model.pt")
        loaded = make_runner(class_name)
        loaded.load(tmp_path / "model.pt")
        assert_close(act(loaded, x), act(source, x))


def test_rsl_rls_own_exports_give_the_policys_actions(tmp_path):
    runner, x = trained(OURS), batch(1)
    runner.export_policy_to_jit(tmp_path)
    assert_close(torch.jit.load(tmp_path / "policy.pt")(x), act(runner, x))
    runner.export_policy_to_onnx(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_close(session.run(None, {"obs": x.numpy()})[0], act(runner, x))


def test_the_legacy_exporter_gives_the_originals_graph_at_opset_11(tmp_path):
    x, operations = batch(4096, (48,)), []
    for norm in (modules.EmpiricalNormalization(48), EmpiricalNormalization(48)):
        norm.update(x)
        torch.onnx.export(
            norm, (x,), tmp_path / "f", input_names=["x"], opset_version=11, dynamo=False
        )
        operations.append([node.op_type for node in onnx.load(tmp_path / "f").graph.node])
        session = onnxruntime.InferenceSession(tmp_path / "f")
        assert_close(session.run(None, {"x": x.numpy()})[0], norm(x))
    assert operations[0] == operations[1]
