"""What each rank of `test_sync` does. Every scenario asserts in its own process."""

import datetime
import os
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.truth import assert_close, assert_same, assert_statistics, snapshot
from torchnorm import (
    ObsNorm,
    PercentileScale,
    PopArt,
    RewardNorm,
    ValueNorm,
    prepare_ddp,
    sync,
    tie,
)

RANK, SIZE, FOLDER = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]


def assert_identical_on_all_ranks(module):
    states = [None] * SIZE
    dist.all_gather_object(states, {k: v for k, v in module.named_buffers() if "returns" not in k})
    for state in states:
        assert_same(state, states[0])


def batch(round_, rank):
    generator = torch.Generator().manual_seed(100 * round_ + rank)
    rows = (rank + round_) % 3 * (7 + 11 * rank)
    return torch.randn(rows, 3, generator=generator, dtype=torch.float64) + 1e4 + rank


def agent():
    return nn.ModuleDict({"obs": ObsNorm({"x": 3}), "reward": RewardNorm(0.0, num_envs=2)})


def textbook_case():
    pair, norm = dist.new_group([0, 1]), ObsNorm(())
    norm.update(torch.full((2,), 2.0 * RANK))
    for _ in range(2):
        sync(norm, pair)
        assert_statistics(norm, [0, 0, 2, 2] if RANK < 2 else [2 * RANK] * 2, rtol=0)


def uneven_batches_with_saves_between():
    module, seen, rewards = agent(), [], []
    for round_ in range(6):
        module["obs"].update({"x": batch(round_, RANK)})
        module["reward"].update(torch.tensor([RANK, round_]), False)
        seen += [batch(round_, rank) for rank in range(SIZE)]
        rewards += [*range(SIZE), *[round_] * SIZE]
        sync(module)
        assert_statistics(module["obs"]["x"], torch.cat(seen), rtol=1e-10)
        assert_statistics(module["reward"], rewards, rtol=1e-10)
        assert module["reward"].returns.tolist() == [RANK, round_]
        assert_identical_on_all_ranks(module)
        if round_ == 1:
            safetensors.torch.save_model(module, f"{FOLDER}/{RANK}.safetensors")
            safetensors.torch.load_model(module := agent(), f"{FOLDER}/{RANK}.safetensors")
        elif round_ == 3:
            dcp.save(module.state_dict(), checkpoint_id=f"{FOLDER}/dcp")
            torch.save(torch.cat(seen), f"{FOLDER}/seen{RANK}.pt")
            state = (module := agent()).state_dict()
            dcp.load(state, checkpoint_id=f"{FOLDER}/dcp")
            module.load_state_dict(state)


def a_nan_on_one_rank():
    norm = ObsNorm(())
    norm.update([RANK, torch.nan if RANK == 1 else RANK])
    for _ in range(2):
        sync(norm)
    assert_statistics(norm, [*range(SIZE), 0, *range(2, SIZE)])
    assert norm.skipped == 1


def value_normalizers():
    torch.manual_seed(0)
    popart, features = PopArt(nn.Linear(4, 1), momentum=0.1), torch.randn(5, 4)
    family = nn.ModuleList(
        [ValueNorm(momentum=0.1), ObsNorm((), momentum=0.1), popart, PercentileScale()]
    )
    alone, outputs = ValueNorm(momentum=0.1), popart.inverse(popart.layer(features))
    for round_ in range(4):
        x = torch.randn(SIZE, 8) + torch.arange(SIZE)[:, None] + round_
        alone.update(x)
        for norm in family:
            norm.update(x[RANK])
        sync(family)
    assert_identical_on_all_ranks(family)
    for norm in family[:3]:
        assert_close(norm.running_mean, alone.running_mean, 1e-10)
        assert_close(norm.running_var, alone.running_var, 1e-10)
    assert_close(popart.inverse(popart.layer(features)), outputs)
    assert family[3].running_count == 32 * SIZE


def inside_ddp():
    def network():
        norm = ObsNorm(1)
        net = nn.Sequential(norm, nn.Sequential(norm), nn.Linear(1, 1))
        net[2].reward_norm = RewardNorm(num_envs=1)
        return net

    net = network()
    wrapped = DistributedDataParallel(prepare_ddp(net))
    for _ in range(2):
        net[0].update(torch.tensor([1.0 * RANK]))
        net[2].reward_norm.update(RANK, False)
        wrapped(torch.ones(1, 1)).sum().backward()
    sync(wrapped)
    assert_statistics(net[0], [[rank] for rank in range(SIZE)] * 2)
    assert net[2].reward_norm.returns.item() == pytest.approx(1.99 * RANK)

    compiled = DistributedDataParallel(torch.compile(prepare_ddp(network()), backend="eager"))
    sync(compiled)

    net = network()
    for _ in range(4):
        sync(net)
    forgotten = DistributedDataParallel(net)
    for module in (forgotten, net):
        with pytest.raises(RuntimeError, match="prepare_ddp"):
            sync(module)


def a_tied_target_and_a_rebuilt_module():
    online, target = (nn.Sequential(ObsNorm(())) for _ in range(2))
    tie(online, target)
    for _ in range(2):
        online[0].update(RANK)
        sync(nn.ModuleList([online, target]))
        assert_statistics(target[0], range(SIZE))
        online.to_empty(device="cpu")


def a_state_that_was_copied_in():
    source = ObsNorm(())
    source.update([0.0, 2.0])
    for learns_first in (False, True):
        norm = ObsNorm(()).freeze().unfreeze().double()
        for name, value in norm.state_dict().items():
            value.copy_(source.state_dict()[name])
        if learns_first:
            norm.update(RANK)
            with pytest.raises(RuntimeError, match="load_state_dict"):
                sync(norm)
        else:
            sync(norm)
            norm.update(RANK)
            sync(norm.freeze().float())
            assert_statistics(norm, [0, 2, *range(SIZE)])


def disagreements():
    with pytest.raises(RuntimeError, match=r"differ in kind, shape.*rank 1"):
        sync(ObsNorm(3 + (RANK == 1)))
    with pytest.raises(RuntimeError, match="differ in kind, shape"):
        sync(ObsNorm(3) if RANK else nn.Identity())
    norm = ObsNorm(())
    norm.update(RANK)
    norm.load_state_dict(snapshot(norm))
    with pytest.raises(RuntimeError, match="Load the same checkpoint"):
        sync(norm)


def a_rank_dies():
    norm = ObsNorm(())
    norm.update([RANK, 9.0])
    dist.barrier()
    if RANK == SIZE - 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        sync(norm)
    assert_statistics(norm, [RANK, 9])


if __name__ == "__main__":
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", patience, SIZE, RANK)
    textbook_case()
    uneven_batches_with_saves_between()
    a_nan_on_one_rank()
    value_normalizers()
    inside_ddp()
    a_tied_target_and_a_rebuilt_module()
    a_state_that_was_copied_in()
    disagreements()
    a_rank_dies()
    os._exit(0)
