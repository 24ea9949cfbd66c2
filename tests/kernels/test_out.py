"""`out=`."""

import os

import pytest
import torch

from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("time_dim", [0, 1])
def test_out_fills_a_row_of_a_rollout(device, dtype, time_dim):
    norm, x = ObsNorm(3).to(device), torch.randn(5, 5, 3, device=device).to(dtype)
    twin, rollout = ObsNorm(3).to(device), torch.zeros_like(x)
    for step in range(4):
        row = rollout.select(time_dim, step)
        assert norm.observe(x[step], out=row) is row
        assert_same(row, twin.observe(x[step]))
    assert not rollout.select(time_dim, 4).any()
    assert_same(norm(x, out=rollout), twin(x))


def test_an_array_goes_into_a_tensor(device):
    x, out = torch.randn(5, 3).double().numpy(), torch.empty(5, 3, device=device)
    ObsNorm(3).to(device).observe(x, out=out)
    assert_close(out, normalized(x, x))


@pytest.mark.parametrize("rows", [5, 3000])
@pytest.mark.parametrize("width", [3, 6])
def test_out_may_be_the_input(device, rows, width):
    x, norm = torch.randn(rows, width, device=device)[:, :3], ObsNorm(3).to(device)
    raw = x.clone()
    assert_close(norm.observe(x, out=x), normalized(raw, raw))
    assert_statistics(norm, raw)


def test_out_may_be_other_columns_of_the_inputs_table(device):
    table = torch.randn(5, 6, device=device)
    ObsNorm(3).to(device).observe(table[:, :3], out=table[:, 3:])
    assert_close(table[:, 3:], normalized(table[:, :3], table[:, :3]))


def made_in_inference_mode(memory):
    with torch.inference_mode():
        return memory[:4].clone()


@pytest.mark.parametrize(
    "make,error,cause",
    [
        (lambda memory: memory.new_zeros(4, 2), ValueError, r"shape \(4, 3\)"),
        (lambda memory: memory.new_zeros(1, 4, 3), ValueError, r"shape \(4, 3\)"),
        (lambda memory: memory[4:].double(), ValueError, "dtype torch.float32"),
        (lambda memory: memory[4:].to("meta"), ValueError, "and meta"),
        (lambda memory: memory[4:].cpu().numpy(), TypeError, "must be a tensor"),
        (lambda memory: memory[7:].expand(4, 3), ValueError, "share memory"),
        (lambda memory: memory[4:].clone().requires_grad_(), ValueError, "gradients"),
        (lambda memory: memory[1:5], ValueError, "overlaps"),
        (lambda memory: memory[::2], ValueError, "overlaps"),
        (made_in_inference_mode, ValueError, "inference mode"),
    ],
)
def test_a_misfit_is_refused_before_anything_is_learned(device, make, error, cause):
    norm, memory = ObsNorm(3).to(device), torch.randn(8, 3, device=device)
    norm.observe(memory[:4], out=memory[4:])
    before = snapshot(norm), memory.clone()
    with pytest.raises(error, match=cause):
        norm.observe(memory[:4], out=make(memory))
    assert_same((snapshot(norm), memory), before)


def test_autograd_notices_a_write_to_out(device):
    norm, out = ObsNorm(3).to(device), torch.zeros(4, 3, device=device)
    loss = (torch.ones(3, device=device, requires_grad=True) * out).sum()
    norm(torch.ones(4, 3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dict_is_written_entry_by_entry_or_not_at_all(device):
    norm = ObsNorm({"a": 2, "b": 2}).to(device)
    x = {key: torch.randn(5, 2, device=device) for key in ("a", "b", "other")}
    out = {key: torch.zeros(5, 2, device=device) for key in "ab"}
    misfits = {"a": out["a"]}, {**out, "b": out["b"][1:]}, {**out, "a": x["b"]}
    for misfit in (*misfits, {**out, "b": out["a"]}):
        with pytest.raises((KeyError, ValueError), match="'b'"):
            norm.observe(x, out=misfit)
    assert not (norm["a"].running_count.any() or out["a"].any())
    y = norm.observe(x, out=out)
    assert y["b"] is out["b"] and y["other"] is x["other"]
    assert_close(out["b"], normalized(x["b"], x["b"]))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="uses no kernel")
def test_out_compiles():
    norm, x, rollout = ObsNorm(3), torch.randn(5, 3), torch.zeros(2, 5, 3)
    step = torch.compile(
        lambda x: norm.observe(x, out=rollout[1]), fullgraph=True, backend="aot_eager"
    )
    step(x)
    assert_close(rollout[1], normalized(x, x))
