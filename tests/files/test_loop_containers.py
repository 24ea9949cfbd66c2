"""`state=` with what real loops hold: containers that grow, and other libraries' objects."""

import collections
import copy
import pathlib
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict, from_modules
from torch import nn

import torchnorm
from tests.support.runs import lively_agent
from tests.support.truth import assert_same
from torchnorm import CheckpointError

Memory = collections.namedtuple("Memory", "h c")


@pytest.fixture
def trip(tmp_path):
    """Saves one value, and gives what a loop that starts with another has after loading."""

    def run(saved, fresh):
        torchnorm.save(nn.Linear(1, 1), tmp_path / "a.pt", state={"x": saved}, overwrite=True)
        torchnorm.load(tmp_path / "a.pt", into=nn.Linear(1, 1), state=(state := {"x": fresh}))
        return state["x"]

    return run


def described(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), hash(tuple(value.ravel().tolist()))
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [*map(described, value)]
    return type(value), value


def random_leaf(rng):
    return rng.choice(
        [
            lambda: rng.choice([None, True, 1 << 70, -0.5, "text", b"", b"bytes", np.float32(2)]),
            lambda: rng.choice([{1, 2}, torch.Size([2]), torch.float16, pathlib.Path("a/b")]),
            lambda: [rng.random() for _ in range(rng.randrange(20))],
            lambda: torch.full((3,), rng.random()),
            lambda: torch.zeros(0),
            lambda: np.full((2, 2), rng.random()),
            lambda: np.full((2, 2), rng.random()).T,
        ]
    )()


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return random_leaf(rng)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    by_key = dict(zip(rng.sample(["a", "b", 0, 1, (2, 3)], len(items)), items, strict=True))
    ordered, default = collections.OrderedDict(by_key), collections.defaultdict(list, by_key)
    return rng.choice([items, tuple(items), collections.deque(items, 5), by_key, ordered, default])


def changed(rng, value):
    """Grows and shrinks the containers, and gives each place that holds no array another value."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return rng.choice([value + 1, None])
    if isinstance(value, dict):
        kept = {key: changed(rng, item) for key, item in value.items() if rng.random() < 0.7}
        result = copy.copy(value)
        result.clear()
        result.update(kept | {f"new{i}": random_value(rng, 2) for i in range(rng.randrange(2))})
        return result
    if type(value) in (list, tuple, collections.deque):
        kept = [changed(rng, item) for item in value][: rng.randrange(5)]
        is_whole = len(kept) == len(value)
        return type(value)(kept + [random_value(rng, 2)] * rng.randrange(3) * is_whole)
    return random_value(rng, 2) if value is None else None


def has_another_size(one, other):
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.shape != other.shape
    if isinstance(one, dict) and isinstance(other, dict):
        return any(has_another_size(one[key], other[key]) for key in one.keys() & other.keys())
    sequences = list | tuple | collections.deque
    are_sequences = isinstance(one, sequences) and isinstance(other, sequences)
    return are_sequences and any(map(has_another_size, one, other))


@pytest.mark.parametrize("seed", range(6))
def test_a_state_comes_back_however_it_has_grown_or_shrunk(seed, trip):
    rng = random.Random(seed)
    for _ in range(20):
        first = random_value(rng, 3)
        later = changed(rng, first)
        assert not has_another_size(first, later)
        for saved, fresh in (later, first), (first, later):
            assert described(trip(saved, copy.deepcopy(fresh))) == described(saved)


def test_containers_are_filled_in_place_for_the_scripts_other_names(trip):
    fresh = [[], collections.deque(maxlen=5), collections.defaultdict(lambda: 7), set()]
    names = list(fresh)
    trip([[np.ones(1)], collections.deque([1.0], 5), collections.defaultdict(int, a=1), {2}], fresh)
    assert names == [[np.ones(1)], collections.deque([1.0]), {"a": 1}, {2}]
    assert names[2]["new"] == 7


@pytest.mark.parametrize("size", [3, 1 << 17])
def test_an_array_that_stands_in_several_places_gets_each_places_values(size, trip):
    frames = [np.full(size, float(i)) for i in range(4)]
    assert_same(trip(frames, [np.zeros(size)] * 4), frames)
    assert_same(trip(frames[1], np.broadcast_to(0.0, size)), frames[1])
    assert_same(trip(frames[1].astype("f"), np.zeros(size)), frames[1])
    assert_same(trip(torch.ones(size), torch.zeros(0)), torch.ones(size))


def test_best_weights_that_start_as_the_modules_own_do_not_overwrite_it(tmp_path):
    module, best = nn.Linear(2, 2), nn.Linear(2, 2).state_dict()
    torchnorm.save(module, tmp_path / "a.pt", state={"best": best})
    other = nn.Linear(2, 2)
    torchnorm.load(tmp_path / "a.pt", into=other, state=(state := {"best": other.state_dict()}))
    assert_same([other.state_dict(), state["best"]], [module.state_dict(), best])


def test_a_buffer_of_another_size_is_refused_with_a_way_out(trip):
    with pytest.raises(CheckpointError, match=r"shape \(9,\).*start as None"):
        trip(torch.ones(5), torch.zeros(9))
    assert trip(torch.ones(5), None).tolist() == [1] * 5


def test_tuples_records_and_tensordicts_come_back(trip):
    memory = trip(Memory(torch.ones(2), torch.ones(2)), Memory(torch.zeros(2), None))
    assert type(memory) is Memory and memory.c.all() and trip(memory, None).h.all()
    records = np.array([(1.5, "ab")], [("reward", "f4"), ("name", "U2")])
    assert trip(records, None) == records
    full = TensorDict(a=torch.ones(4, 1 << 16), batch_size=[4])
    assert trip(full, torch.zeros_like(full))["a"].all()
    one, other = (from_modules(nn.Linear(2, 1), nn.Linear(2, 1), as_module=True) for _ in "ab")
    assert torch.equal(trip(one, other)["weight"], one["weight"])


def test_torchrls_replay_buffer_comes_back(trip):
    data = pytest.importorskip("torchrl.data")
    full, empty = (data.ReplayBuffer(storage=data.LazyTensorStorage(9)) for _ in "ab")
    full.extend(TensorDict(a=torch.arange(4.0), batch_size=[4]))
    assert trip(full, empty)[:]["a"].tolist() == [0, 1, 2, 3]


class Replay(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.register_buffer("rewards", torch.full((9,), fill))
        self.rows, self.position, self.newest = torch.full((9, 2), fill), int(fill), None


def test_a_buffer_keeps_what_its_state_dict_leaves_out(trip):
    (full := Replay(1.0)).newest = torch.ones(2)
    back = trip(full, Replay(0.0))
    assert back.rewards.all() and back.rows.all() and back.position == 1 and back.newest.all()


def test_a_target_loads_whether_or_not_it_is_compiled(trip):
    saved, plain = nn.Linear(3, 1), nn.Linear(3, 1)
    assert torch.equal(trip(torch.compile(saved), plain).weight, saved.weight)
    assert torch.equal(trip(saved, torch.compile(nn.Linear(3, 1))).weight, saved.weight)


def test_an_optimizer_of_another_agent_than_the_loaded_one_is_refused(tmp_path):
    def loop(agent):
        alpha = torch.zeros((), requires_grad=True)
        tuner = {"alpha": alpha, "tuner": torch.optim.Adam([alpha])}
        return tuner | ({"optimizer": torch.optim.Adam(agent.parameters())} if agent else {})

    torchnorm.save(agent := lively_agent(), path := tmp_path / "a.pt", state=loop(agent))
    with pytest.raises(CheckpointError, match=r"state\['optimizer'\] trains.*into="):
        torchnorm.load(path, state=loop(lively_agent()))
    torchnorm.save(agent, path, state=loop(None))
    assert_same(torchnorm.load(path, state=loop(None)).state_dict(), agent.state_dict())


def random_item(rng, depth):
    leaves = [
        lambda: rng.choice([None, True, 1, 1.0, 1 << 70, -0.0, float("inf"), "é", np.bool_(True)]),
        lambda: rng.choice([np.float32(rng.random()), np.array(rng.random()), np.ones(2, ">i2")]),
        lambda: np.full((2, rng.randrange(2)), rng.random()),
        lambda: torch.full((rng.randrange(2),) * rng.randrange(2), rng.random()).bfloat16(),
    ]
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(leaves)()
    items = [random_item(rng, depth - 1) for _ in range(rng.randrange(4))]
    by_key = dict(zip(rng.sample("abc", len(items)), items, strict=True))
    return rng.choice([items, tuple(items), by_key, Memory(items, None)])


@pytest.mark.parametrize("seed", range(4))
def test_long_containers_of_small_items_come_back_with_every_type(seed, trip):
    rng = random.Random(seed)
    items = [random_item(rng, 2) for _ in range(200)]
    few_long_rows, with_bytes = [items[:50], items[50:100]] + [0] * 40, [*items, b"no column"]
    for saved in items, collections.deque(items), dict(enumerate(items)), few_long_rows, with_bytes:
        assert described(trip(saved, None)) == described(saved)
    assert trip(pairs := {(i, -i) for i in range(99)}, set()) == pairs


def test_a_history_of_100_000_returns_and_a_deque_of_transitions_come_back(trip):
    returns = np.random.default_rng(0).random(100_000).tolist()
    assert trip(returns, []) == returns
    losses = torch.rand(40_000)
    assert torch.stack(trip([loss.clone() for loss in losses], [])).equal(losses)
    steps = [(np.full(40, i), torch.full((40,), i), i % 2 == 0, {}) for i in range(3000)]
    back = trip(collections.deque(steps, 5000), collections.deque(maxlen=5000))
    assert described(list(back)) == described(steps) and back[0][0].base is None


class Rows:
    def __init__(self, fill, make):
        self.rows = make((1 << 20,), fill)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows[:] = state["rows"]


@pytest.mark.parametrize("make", [np.full, torch.full])
@pytest.mark.parametrize("fill", [0.0, 2.0])
def test_a_failed_load_gives_a_large_buffer_its_rows_back(make, fill, tmp_path):
    torchnorm.save(nn.Linear(1, 1), path := tmp_path / "a.pt", state={"x": Rows(1.0, make)})
    with pytest.raises(CheckpointError):
        torchnorm.load(path, into=nn.Linear(2, 2), state=(state := {"x": Rows(fill, make)}))
    assert (state["x"].rows == fill).all()


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_buffer_is_filled_although_a_view_of_it_comes_first(make, trip):
    rows = make([[0.0, 0.0], [0.0, 0.0]])
    back = trip([make([7.0, 8.0]), make([[1.0, 2.0], [3.0, 4.0]])], [rows[0], rows])
    assert rows.tolist() == [[1, 2], [3, 4]] and back[0].tolist() == [7, 8]


@pytest.mark.parametrize("less", [None, {"best": 3.0}])
@pytest.mark.parametrize("items", [1, 100_000])
def test_a_loop_with_an_optimizer_is_not_replaced_by_less(items, less, tmp_path):
    module, path = nn.Linear(1, 1), tmp_path / "a.pt"
    state = {"optimizer": torch.optim.Adam(module.parameters()), "log": tuple(range(items))}
    torchnorm.save(module, path, state=state)
    with pytest.raises(FileExistsError, match="optimizer"):
        torchnorm.save(module, path, state=less)
