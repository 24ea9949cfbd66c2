import concurrent.futures
import gc
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.support.processes import LOOPBACK, python, torchrun
from tests.support.truth import assert_same, assert_statistics, snapshot
from torchnorm import ObsNorm, RewardNorm, frozen, sync
from torchnorm.training import resume


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("size", [2, 4])
def test_scenarios_on_real_ranks_and_their_checkpoint_in_one_process(size, tmp_path):
    def run(rank):
        return python("-m", "tests.support.ranks", rank, size, tmp_path, env=LOOPBACK, check=False)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    assert not any(r.returncode for r in results), "\n".join(r.stderr[-1500:] for r in results)
    module = nn.ModuleDict({"obs": ObsNorm({"x": 3}), "reward": RewardNorm(num_envs=2)})
    state = module.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    module.load_state_dict(state)
    assert_statistics(module["obs"]["x"], torch.load(tmp_path / "seen0.pt"), rtol=1e-10)


def test_without_a_process_group_nothing_happens():
    norm = ObsNorm(2)
    norm.update(torch.randn(3, 2))
    before = snapshot(norm)
    sync(norm)
    assert_same(snapshot(norm), before)


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setenv(*next(iter(LOOPBACK.items())))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_only_a_write_to_all_state_makes_sync_search_the_heap(lone_rank, monkeypatch):
    searches, norm = [], ObsNorm(2)
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or [])
    for _ in range(2):
        sync(norm)
        with frozen(norm):
            norm.update(torch.ones(2))
        norm.freeze().unfreeze().float().load_state_dict(snapshot(norm))
    assert not searches
    for buffer in norm.buffers():
        buffer.copy_(buffer.clone())
    sync(norm)
    assert searches


class PretendedMoves(torch.overrides.TorchFunctionMode):
    """Tensors stay on the CPU, and `last` is where the latest one was to go."""

    last = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("cpu", "cuda"):
            self.last = func.__name__
        elif func is torch.Tensor.to and isinstance(args[-1], torch.device):
            self.last = str(args[-1])
        else:
            return func(*args, **(kwargs or {}))
        return args[0]


@pytest.mark.parametrize(
    "backend,config,weights_on,expected",
    [
        (
            "undefined",
            "cuda:nccl",
            "cuda:1",
            "cuda:1",
        ),  # a plain init_process_group() on a GPU host
        ("undefined", "cuda:nccl", "cpu", "cuda"),
        ("undefined", "cpu:gloo,cuda:nccl", "cuda:1", "cpu"),  # the same on torch 2.4
        ("nccl", "cuda:nccl", "cuda:1", "cuda:1"),
        ("xccl", "xpu:xccl", "xpu:1", "xpu:1"),
    ],
)
def test_sync_sends_from_a_device_that_the_group_has(
    backend, config, weights_on, expected, lone_rank, monkeypatch
):
    """The names and configurations are those of torch's `BackendConfig`."""
    model, sent_from = nn.Sequential(ObsNorm(2)), []
    model.parameters = lambda: [types.SimpleNamespace(device=torch.device(weights_on))]

    def all_gather(everyone, mine, group):
        sent_from.append(moves.last)
        everyone[0].copy_(mine)

    monkeypatch.setattr(dist, "get_backend", lambda group: backend)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(dist, "all_gather", all_gather)
    with PretendedMoves() as moves:
        sync(model)
    assert sent_from == [expected, expected]


def test_a_moved_normalizer_keeps_nothing_on_its_old_device():
    norm = ObsNorm(7919)
    norm.load_state_dict(snapshot(norm))
    norm.to("meta")
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (7919,)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def test_two_ranks_resume_exactly_and_one_process_can_go_on(tmp_path):
    train = ["train", "ppo", "--env-id", "CartPole-v1", "--total-timesteps", 400, "--num-steps", 32]
    train += ["--num-minibatches", 2, "--normalize-value", "--device", "cpu", "--out"]
    torchrun(*train, tmp_path / "whole")
    torchrun(*train, tmp_path / "halved", "--stop-at", 170)
    with pytest.warns(UserWarning, match="had 2 process"):
        assert resume(tmp_path / "halved", progress=False).learn(40).steps == 210
    torchrun("resume", tmp_path / "halved", "--device", "cpu")
    whole, halved = torch.load(tmp_path / "whole"), torch.load(tmp_path / "halved")
    assert_same([halved["agent"], halved["trainer"]], [whole["agent"], whole["trainer"]])
    assert whole["agent"]["state"]["obs_norm.running_count"][0] == 384
    assert_same(halved["step_model"], whole["step_model"])
    assert 160 < whole["step_model"]["count"] <= 192  # the first rank's steps, less episodes' ends
