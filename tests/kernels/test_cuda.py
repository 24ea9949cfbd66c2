"""What only a real GPU can show. `test_backends` runs there too."""

import contextlib
import copy

import pytest
import torch

from tests.support.processes import python
from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm, RewardNorm, frozen, fuse
from torchnorm.kernels import triton_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextlib.contextmanager
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_triton_is_chosen():
    norm = ObsNorm(3).cuda()
    assert norm._binder.bind(norm._buffers, norm._alerts).backend is triton_backend


@pytest.mark.parametrize("shape", [(1, 17), (16, 17), (64, 376), (4096, 235), (65536, 128)])
def test_all_back_ends_agree_and_triton_repeats_itself(shape, monkeypatch):
    batches, results = [torch.randn(shape) + 1e3 * i for i in range(2)], []
    for name, device in [
        ("triton", "cuda"),
        ("triton", "cuda"),
        ("torch", "cuda"),
        ("auto", "cpu"),
    ]:
        monkeypatch.setenv("TORCHNORM_BACKEND", name)
        norm = ObsNorm(shape[1]).to(device)
        results.append([norm.observe(x) for x in batches][-1])
        assert_statistics(norm, torch.cat(batches))
        assert_close(results[-1], results[0])
    assert_same(results[1], results[0])


@pytest.mark.parametrize("rows", [16, 4096])
def test_cuda_graph_learns_on_replay_and_obeys_freezing(rows):
    modules = torch.nn.ModuleList([ObsNorm(48), RewardNorm(num_envs=rows)]).cuda()
    eager = copy.deepcopy(modules)
    x, reward = torch.randn(rows, 48, device="cuda"), torch.randn(rows, device="cuda")

    def step(norms):
        return norms[0].observe(x), norms[1].observe(reward, reward > 1)

    with frozen(modules):
        step(modules)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(modules)
    for _ in range(3):
        x.normal_(2), reward.normal_()
        graph.replay()
        assert_same(outputs, step(eager))
    with frozen(modules):
        graph.replay()
    assert_same(snapshot(modules), snapshot(eager))


def test_side_stream_orders_the_kernels_after_its_own_work():
    norm, stream = ObsNorm(48).cuda(), torch.cuda.Stream()
    source, x = torch.randn(4096, 48, device="cuda"), torch.zeros(4096, 48, device="cuda")
    ObsNorm(48).cuda().observe(x)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = norm.observe(x.copy_(source))
    stream.synchronize()
    assert_close(y, normalized(source, source))


def test_no_call_syncs_with_the_host():
    obs_norm, reward_norm = ObsNorm(48).cuda(), RewardNorm().cuda()
    x = torch.randn(4096, 48, device="cuda")
    with syncs_raise():
        for batch in (x[:8], x):
            obs_norm.observe(batch, mask=batch[:, 0] > 0)
            obs_norm(batch)
        reward_norm.observe(x[:, 0], x[:, 1] > 0, False)
        with frozen(obs_norm):
            obs_norm.eval().observe(x)
    assert obs_norm.running_count[0] > 0


def test_skipped_values_are_reported_at_the_next_save():
    norm = ObsNorm(2).cuda()
    norm.update(torch.tensor([torch.nan, 1.0]))
    with pytest.warns(RuntimeWarning, match="kept 1 NaN"):
        norm.state_dict()


def test_cuda_file_loads_where_there_is_no_gpu(tmp_path):
    norm, x = ObsNorm(3).cuda(), torch.randn(50, 3) + 4
    y = norm.observe(x)
    torch.save({"state": norm.state_dict(), "x": x, "y": y}, tmp_path / "file.pt")
    code = """
import sys, torch, torchnorm
file, norm = torch.load(sys.argv[1], map_location="cpu", weights_only=True), torchnorm.ObsNorm(3)
norm.load_state_dict(file["state"])
print(torch.cuda.is_available(), torch.allclose(norm(file["x"]), file["y"], atol=1e-6))
"""
    result = python("-c", code, tmp_path / "file.pt", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.split() == ["False", "True"]


def test_inductors_cuda_graphs_replay_the_kernels():
    modules = torch.nn.ModuleList([ObsNorm(48), RewardNorm(num_envs=4096)]).cuda()
    eager = copy.deepcopy(modules)

    def step(norms, x):
        return norms[0].observe(x), norms[1].observe(x[:, 0], x[:, 1] > 1)

    graphed = torch.compile(lambda x: step(modules, x), mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for x in torch.randn(5, 4096, 48, device="cuda"):
        assert_same(graphed(x), step(eager, x))
    assert_same(snapshot(modules), snapshot(eager))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_the_drop_ins_never_sync_with_the_host():
    rsl_rl = pytest.importorskip("torchnorm.adapters.rsl_rl").EmpiricalNormalization(48, until=9)
    skrl = pytest.importorskip("torchnorm.adapters.skrl").RunningStandardScaler(48, device="cuda")
    rsl_rl, x = rsl_rl.cuda(), torch.randn(4096, 48, device="cuda")
    rsl_rl.update(x), skrl(x, train=True)  # each makes its scratch space
    with syncs_raise():
        rsl_rl.update(x), rsl_rl(x), skrl(x, train=True)
    assert (rsl_rl.count, skrl.current_count) == (4096, 1 + 2 * 4096)


def test_a_blank_normalizer_in_training_can_be_captured():
    net = torch.nn.Sequential(ObsNorm(3), torch.nn.Linear(3, 1)).cuda()
    x = torch.randn(8, 3, device="cuda")
    net(x)
    with (
        pytest.warns(RuntimeWarning, match="no data yet"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        net(x)


def test_fuse_replays_one_graph_for_each_batch_size_on_live_weights(monkeypatch):
    net = torch.nn.Sequential(ObsNorm(3), torch.nn.Linear(3, 2), torch.nn.Tanh()).cuda()
    act, replays, replay = fuse(net), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    results = []
    for rows in 4, 9, 4, 9:
        x = torch.randn(rows, 3, device="cuda")
        net[0].update(x), net[1].reset_parameters()
        results.append((act(x), net(x)))
    for found, expected in results:
        assert_close(found, expected)
    assert (len(replays), len(set(replays))) == (4, 2)
    with syncs_raise():
        act(x)
