"""Inside `torch.compile`, learning runs the fused kernels, and nowhere else."""

import copy
import gc
import weakref

import pytest
import tensordict
import torch
from torch import nn

from tests.support.kernel_runs import record_kernel_runs
from tests.support.truth import (
    assert_close,
    assert_same,
    assert_statistics,
    check_reward_steps,
    normalized,
    snapshot,
)
from torchnorm import ObsNorm, PopArt, RewardNorm, RunningMeanStd, ValueNorm
from torchnorm.kernels import custom_ops, interface

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_FUSED = torch.__version__ >= "2.7"  # older ones must give the same results, with plain ops


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    torch.compiler.reset()
    return record_kernel_runs(monkeypatch, DEVICE)


def rows(*shape):
    return torch.randn(*shape, device=DEVICE) * 3 + 100


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_inductor_runs_every_kernel_in_place_and_in_order(runs):
    def step(norms, x, halves, table):
        entries, images, moments, value, popart, reward = norms
        obs, mask = {"a": x, "b": x[:, 0]}, x[:, 1] > 99
        before = entries(obs)["a"]
        learned = entries.observe(obs, mask)
        images.observe(x.reshape(-1, 2, 2).byte(), mask, out=table[1, : len(x)])
        moments.update(x.t().contiguous().t())
        scaled = reward.observe(x[:5, 2], x[:5, 3] > 101, mask=mask[:5])
        reward.update(x[:2, 0], False, env_ids=torch.arange(1, 3, device=DEVICE))
        values = value.observe(halves), popart.observe(x[:, :2])
        return before, learned, scaled, values, entries(obs)["a"]

    norms = [ObsNorm({"a": 4, "b": ()}), ObsNorm((2, 2), channel_dim=1), RunningMeanStd(4)]
    norms += [ValueNorm(), PopArt(nn.Linear(3, 2)), RewardNorm(num_envs=5)]
    norms = nn.ModuleList(norms).to(DEVICE)
    eager, in_graph = copy.deepcopy(norms), compiled(step, "inductor", dynamic=True)
    addresses = [buffer.data_ptr() for buffer in norms.buffers()]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (7, 9, 300):
            x, tables = rows(size, 4), [torch.zeros(3, 301, 2, 2, device=DEVICE) for _ in "ab"]
            expected = step(list(eager), x, x.bfloat16(), tables[0])
            runs.clear()
            found = in_graph(list(norms), x, x.bfloat16(), tables[1])
            torch.testing.assert_close(found, expected)
            assert_same(*tables)
            assert sorted(runs) == (["observe"] * 6 + ["reward"] * 2) * IS_FUSED
    assert [buffer.data_ptr() for buffer in norms.buffers()] == addresses
    torch.testing.assert_close(norms.state_dict(), eager.state_dict())


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reward_steps_match_a_plain_loop(backend, runs):
    norm = RewardNorm(0.9, num_envs=40).to(DEVICE)
    in_graph = compiled(norm.observe, backend)
    norm.observe = lambda *step: in_graph(*(torch.as_tensor(v, device=DEVICE) for v in step))
    check_reward_steps(norm, 40, steps=5)
    assert len(runs) == 5 * IS_FUSED


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_out_may_be_the_input_or_overlap_it(backend):
    norm, table = ObsNorm(3).to(DEVICE), rows(2000, 3)
    first = table.clone()
    compiled(lambda x: norm.observe(x, out=x), backend)(table)
    assert_close(table, normalized(first, first))
    second = table[:-1].clone()
    compiled(lambda t: norm.observe(t[:-1], out=t[1:]), backend)(table)
    assert_close(table[1:], normalized(second, torch.cat([first, second])))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_gradients_are_those_of_each_calls_own_statistics(backend, runs):
    norm = ObsNorm(3, clip=1).to(DEVICE)
    eager, in_graph = copy.deepcopy(norm), compiled(norm.observe, backend)
    batches = [(rows(9, 3) * scale).requires_grad_() for scale in (1, 5)]
    outputs = [in_graph(x) for x in batches]
    assert len(runs) == 2 * IS_FUSED
    found = torch.autograd.grad(sum(y.sum() for y in outputs), batches)
    expected = torch.autograd.grad(sum(eager.observe(x).sum() for x in batches), batches)
    torch.testing.assert_close(found, expected)


def test_one_graph_serves_shared_swapped_and_other_buffers():
    norm, twin, other = (ObsNorm(3).to(DEVICE) for _ in range(3))
    tensordict.from_module(norm).data.to_module(twin)
    update, x = compiled(lambda norm, x: norm.update(x), "inductor"), rows(5, 6, 3)
    update(norm, x[0]), update(twin, x[1]), update(other, x[2])
    assert_statistics(norm, x[:2].flatten(0, 1))
    other.load_state_dict(snapshot(norm), assign=True)
    update(other, x[3]), norm.update(x[4])
    assert_statistics(other, x[[0, 1, 3]].flatten(0, 1))
    assert_statistics(twin, x[[0, 1, 4]].flatten(0, 1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_twins_in_one_graph_see_each_others_updates(backend):
    norm, twin, x = ObsNorm(3).to(DEVICE), ObsNorm(3).to(DEVICE), rows(2, 6, 3)
    tensordict.from_module(norm).data.to_module(twin)
    y = compiled(lambda x: (norm.update(x[0]), twin.observe(x[1]))[1], backend)(x)
    assert_close(y, normalized(x[1], x.flatten(0, 1)))
    assert_statistics(norm, x.flatten(0, 1))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_buffers_may_be_slices_of_larger_memory(is_shared, dynamic):
    norms = nn.ModuleList([ObsNorm(3), RewardNorm(num_envs=4), ValueNorm()]).to(DEVICE)
    eager, memory = copy.deepcopy(norms), torch.zeros(32, 20, dtype=torch.float64, device=DEVICE)
    for i, buffer in enumerate(norms.buffers()):
        row = memory[i] if is_shared else memory[i].clone()
        buffer.data = row[2 : 2 + buffer.numel()].view_as(buffer).copy_(buffer)

    def step(norms, x):
        return norms[0].observe(x), norms[1].observe(x[:4, 0], False), norms[2].observe(x)

    in_graph = compiled(step, "inductor", dynamic=dynamic)
    for x in rows(2, 6, 3):
        torch.testing.assert_close(in_graph(list(norms), x), step(eager, x))
    torch.testing.assert_close(norms.state_dict(), eager.state_dict())
    assert not memory[:, :2].any()


@pytest.mark.skipif(not IS_FUSED, reason="its Inductor tells autograd of no write")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_autograd_learns_of_the_write(backend):
    norm = ObsNorm(3).to(DEVICE)
    loss = (norm.running_mean * rows(3).requires_grad_()).sum()
    compiled(norm.update, backend)(rows(4, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_kept_plan_keeps_no_buffer_alive():
    norm = ObsNorm(3).to(DEVICE)
    compiled(lambda norm, x: norm.update(x), "eager")(norm, rows(4, 3))
    storage = weakref.ref(norm.running_mean.untyped_storage())
    assert storage() is not None
    del norm
    torch.compiler.reset()
    gc.collect()
    assert storage() is None


WRONG_SHAPES = {
    r"observation\['b'\]: ObsNorm expects trailing shape \(4,\), got \(5, 3\)": (
        lambda obs, reward, x: obs.observe({"a": x, "b": x})
    ),
    r"ObsNorm expects trailing shape \(4,\), got \(5, 3\)": lambda obs, reward, x: obs["b"](x),
    r"mask needs one value per row, shape \(5,\), got \(3,\)": (
        lambda obs, reward, x: obs["a"].update(x, x[0] > 0)
    ),
    r"out must have the result's shape \(5, 3\).* it has \(3,\)": (
        lambda obs, reward, x: obs["a"].observe(x, out=x[0])
    ),
    r"returns for 6 environment\(s\), got 5": lambda obs, reward, x: reward.update(x[:, 0], False),
    r"one step at a time.* \(5, 3\)": lambda obs, reward, x: reward.update(x, False),
}


@pytest.mark.parametrize("message", WRONG_SHAPES)
@pytest.mark.parametrize("options", [{"fullgraph": True}, {"dynamic": True}], ids=str)
def test_a_wrong_shape_is_refused_by_name_before_anything_is_learned(options, message):
    obs, reward = ObsNorm({"a": 3, "b": 4}).to(DEVICE), RewardNorm(num_envs=6).to(DEVICE)
    wrong_call = WRONG_SHAPES[message]

    def step(x):
        obs["a"].update(x)
        wrong_call(obs, reward, x)

    with pytest.raises(ValueError, match=message):
        torch.compile(step, backend="aot_eager", **options)(rows(5, 3))
    assert not obs["a"].running_count.any()


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = ObsNorm(3)

    def forward(self, x):
        return self.norm.observe(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_has_no_op_of_ours(strict, runs):
    module, x = Learner().to(DEVICE), rows(5, 3)
    compiled(module)(x)
    program = torch.export.export(module, (x,), strict=strict)
    assert "torchnorm" not in [getattr(n.target, "namespace", "") for n in program.graph.nodes]
    assert_close(program.module()(x + 1), normalized(x + 1, torch.cat([x, x + 1])))
    assert len(runs) == 1 * IS_FUSED


def test_forcing_plain_torch_keeps_the_ops_out_of_the_graph(monkeypatch, runs):
    monkeypatch.setenv("TORCHNORM_BACKEND", "torch")
    norm, x = ObsNorm(3).to(DEVICE), rows(5, 3)
    assert_close(compiled(norm.observe)(x), normalized(x, x))
    assert runs == []


def test_the_ops_take_plain_torch_where_the_kernels_cannot_run(monkeypatch):
    monkeypatch.setattr(custom_ops.dispatch, "backend_for", lambda device: None)
    norm, x = ObsNorm(3).to(DEVICE), rows(2, 5, 3)
    observe = compiled(norm.observe, "eager")
    with torch.inference_mode():
        observe(x[0])
    assert_close(observe(x[1]), normalized(x[1], x.flatten(0, 1)))


def state_of(norm):
    return [norm.get_buffer(name) for name in norm._LEARNED], norm.settings, norm.pause_depth


@pytest.mark.parametrize("emit", [0, interface.EMIT])
def test_opcheck_accepts_observe(emit):
    x, state = rows(6, 3), state_of(ObsNorm(3).to(DEVICE))
    arguments = x, x[:, 0] > 99, *state, 1, 1, interface.LEARN | emit, torch.float32
    torch.library.opcheck(torch.ops.torchnorm.observe.default, arguments)


@pytest.mark.parametrize("emit", [0, interface.EMIT])
def test_opcheck_accepts_the_reward_step(emit):
    norm, reward = RewardNorm(num_envs=6).to(DEVICE), rows(6)
    state = state_of(norm)
    work = interface.LEARN | interface.CLEAR_AFTER_DONE | emit
    arguments = norm.returns, reward, reward > 101, None, None, *state, work, torch.float32
    torch.library.opcheck(torch.ops.torchnorm.reward_step.default, arguments)
