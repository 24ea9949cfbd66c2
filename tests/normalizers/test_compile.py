"""`torch.compile`, TorchScript, and the habits of fast RL code."""

import copy

import pytest
import tensordict
import torch
from packaging.version import Version
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, TensorDictModule
from torch import nn

import torchnorm
from tests.support.envs import Camera
from tests.support.runs import as_tensors, lively_agent, observations
from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm, PercentileScale, PopArt, RewardNorm, ValueNorm, frozen

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    torch.compiler.reset()
    # Older versions of tensordict cause a recompile whenever a cache of their own grows.
    is_old = Version(tensordict.__version__) < Version("0.15")
    may_recompile = is_old and "tensordict" in request.node.name.lower()
    with torch._dynamo.config.patch(error_on_recompile=not may_recompile):
        yield


def compile_once(function, backend):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def rows(n, *shape):
    return torch.randn(n, *shape, device=DEVICE) * 3 + 100


def entries(n):
    return {"b": {"c": rows(n)}, "a": rows(n, 3)}


CASES = {
    "obs": (lambda: ObsNorm(3), lambda n: (rows(n, 3), rows(n) > 99)),
    "image": (lambda: ObsNorm((3, 4, 5), channel_dim=0), lambda n: (rows(n, 3, 4, 5).byte(),)),
    "dict": (lambda: ObsNorm({"a": 3, "b": {"c": ()}}), lambda n: (entries(n),)),
    "tensordict": (
        lambda: ObsNorm({"a": 3, "b": {"c": ()}}),
        lambda n: (TensorDict(entries(n), [n]),),
    ),
    "reward": (lambda: RewardNorm(num_envs=6), lambda n: (rows(6), rows(6) > 102, rows(6) > 104)),
    "value": (ValueNorm, lambda n: (rows(n),)),
    "popart": (lambda: PopArt(nn.Linear(4, 3)), lambda n: (rows(n, 3),)),
    "percentile": (PercentileScale, lambda n: (rows(n),)),
}


def leaves(tree):
    return list(TensorDict({"tree": tree}).values(True, True, sort=True))


@pytest.mark.parametrize(
    "case,backend",
    [*((case, "aot_eager") for case in CASES), ("obs", "inductor"), ("reward", "inductor")],
)
def test_three_verbs_compile_once_and_match_eager(case, backend):
    build, arguments = CASES[case]
    norm = build().to(DEVICE)
    eager = copy.deepcopy(norm)

    def verbs(module, *args):
        module.update(*args)
        return module.observe(*args), module(args[0])

    compiled = compile_once(verbs, backend)
    for round_ in range(100):
        args = arguments(7 + round_ % 5)
        for module in (norm, eager):
            if round_ % 10 == 3:
                module.update(*args)
            elif round_ == 40:
                module.freeze()
            elif round_ == 50:
                module.load_state_dict(snapshot(eager.unfreeze()))
        with frozen(nn.ModuleList([norm, eager] * (round_ == 70))):
            for actual, expected in zip(compiled(norm, *args), verbs(eager, *args), strict=True):
                for pair in zip(leaves(actual), leaves(expected), strict=True):
                    assert_close(*pair)
    for name, value in eager.state_dict().items():
        torch.testing.assert_close(norm.state_dict()[name], value)


SCALARS = {
    "obs": lambda: ObsNorm(()),
    "reward": lambda: RewardNorm(0.0, num_envs=64),
    "value": lambda: ValueNorm(momentum=None),
    "popart": lambda: PopArt(nn.Linear(2, 1), momentum=None),
    "percentile": PercentileScale,
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("case", SCALARS)
def test_compiled_scalar_normalizers_count_every_sample(case, dynamic):
    """Dynamo in torch 2.7 to 2.13 drops in-place writes to 0-dim float64 tensors on the CPU."""
    norm, flags = SCALARS[case](), (torch.zeros(64, dtype=torch.bool),) * (case == "reward")
    observe = torch.compile(norm.observe, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for _ in range(3):
        observe(torch.randn(64), *flags)
    assert norm.running_count == 192


def test_compiled_code_may_freeze_and_merge():
    norm, other = ObsNorm(()), ObsNorm(())
    other.update([1.0, 3.0])

    @torch.compile(backend="aot_eager")
    def step(x):
        with frozen(norm):
            norm.update(x)
        norm.merge(other)

    with torch._dynamo.config.patch(error_on_recompile=False):
        for _ in range(3):
            step(torch.randn(8))
    assert_statistics(norm, [1, 3] * 3)


def test_a_compiled_half_precision_popart_warns_at_the_next_save():
    norm = PopArt(nn.Linear(2, 1)).bfloat16()
    compile_once(norm.update, "aot_eager")(torch.randn(8))
    with pytest.warns(RuntimeWarning, match="cannot keep the outputs"):
        norm.state_dict()


def test_a_recompile_would_be_noticed():
    norm = ObsNorm(3)
    observe = compile_once(norm.observe, "eager")
    observe(torch.ones(5, 3))
    with pytest.raises(torch._dynamo.exc.RecompileError):
        observe(torch.ones(5, 3).double())


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its Dynamo cannot register a buffer")
def test_reward_norm_without_num_envs_compiles_too():
    norm = RewardNorm(0.5)
    observe = torch.compile(norm.observe, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=False):  # the first call sizes the returns
        for _ in range(2):
            observe(torch.tensor([1.0, 2.0]), torch.tensor([False, False]))
    assert norm.returns.tolist() == [1.5, 3.0]


@pytest.mark.parametrize(
    "kind,container,backend",
    [("ppo", dict, "inductor"), ("ppo", TensorDict, "aot_eager"), ("sac", TensorDict, "aot_eager")],
)
def test_agents_compile_once_and_follow_their_statistics(kind, container, backend, tmp_path):
    agent, pool = lively_agent(kind), as_tensors(observations(Camera(), 130))
    torchnorm.save(lively_agent(kind), tmp_path / "other")
    compiled = compile_once(agent, backend)
    for round_ in range(100):
        size = 17 + round_ % 9
        obs = {key: value[round_ : round_ + size].clone() for key, value in pool.items()}
        obs = obs if container is dict else TensorDict(obs, [size])
        agent.obs_norm.update(obs)
        if round_ == 50:
            compiled.load(tmp_path / "other")
        with torch.no_grad():
            assert_close(compiled(obs), agent(obs))


@pytest.mark.parametrize("save", [torchnorm.save, lambda m, path: torch.save(m.state_dict(), path)])
@pytest.mark.parametrize("whole", [True, False])
def test_compiled_and_plain_agents_load_each_others_files(save, whole, tmp_path):
    def compiled(agent):
        if not whole:
            agent.actor = torch.compile(agent.actor)
        return torch.compile(agent) if whole else agent

    source, target = lively_agent(), lively_agent()
    expected = snapshot(source)
    save(compiled(source), tmp_path / "compiled")
    plain = torchnorm.load(tmp_path / "compiled")
    assert_same(snapshot(plain), expected)
    save(plain, tmp_path / "plain")
    compiled(target).load(tmp_path / "plain")
    assert_same(list(target.state_dict().values()), list(expected.values()))
    fresh = lively_agent()
    fresh.load_state_dict(torch.compile(plain).state_dict())
    assert_same(snapshot(fresh), expected)


def policy():
    net = nn.Sequential(ObsNorm(3), nn.Linear(3, 2))
    net[0].update(torch.randn(20, 3) * 4 + 9)
    return net


def test_a_twin_shares_statistics_settings_and_freezing():
    net, twin, x = policy(), policy(), torch.randn(5, 3) + 9
    twin(x)
    tensordict.from_module(net).data.to_module(twin)
    net[0].update(x)
    net[0].clip = 0.1
    with frozen(net):
        twin[0].update(x)
    assert_same(twin(x), net(x).detach())
    twin[0].update(x)
    assert net[0].running_count[0] == 30


def test_a_snapshot_restored_inside_frozen_leaves_frozen_working():
    norm = ObsNorm(3)
    saved = tensordict.from_module(norm).clone()
    for _ in range(2):
        with frozen(norm):
            norm.update(torch.ones(3))
            assert not norm.running_count.any()
            tensordict.from_module(norm).update_(saved)


@pytest.mark.filterwarnings("ignore")
def test_tensordict_module_and_cuda_graph_module():
    norm, batches = ObsNorm(3).to(DEVICE), [rows(5, 3) for _ in range(6)]
    step = CudaGraphModule(TensorDictModule(norm.observe, ["obs"], ["out"]), warmup=2)
    for x in batches:
        out = step(TensorDict(obs=x, batch_size=[5]))["out"]
    assert_close(out, normalized(x, torch.cat(batches)))


def test_functional_call_and_vmap_over_stacked_critics():
    nets, x = [policy() for _ in range(3)], torch.randn(5, 3) + 9
    expected = torch.stack([net(x) for net in nets])
    assert_same(torch.func.functional_call(nets[0], nets[1].state_dict(), x), expected[1])
    template = copy.deepcopy(nets[0]).to("meta")
    call = torch.vmap(lambda state: torch.func.functional_call(template, state, x))
    assert_close(call(torch.func.stack_module_state(nets)), expected)

    def with_tensordict(state):
        with state.to_module(template):
            return template(x)

    assert_close(torch.vmap(with_tensordict)(tensordict.from_modules(*nets)), expected)
    assert_same(nets[0](x), expected[0])


def test_autocast_leaves_statistics_and_outputs_exact():
    norm, x = ObsNorm(3), (torch.randn(50, 3) + 1e4).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(norm.observe(x), normalized(x, x))


def test_lerp_over_a_targets_whole_state():
    online, x = lively_agent("sac"), observations(Camera(), 4)
    target = copy.deepcopy(online)
    online.obs_norm.update(x)
    online.obs_norm.freeze()
    for weight, is_frozen in ((0.3, False), (0.4, True), (1.0, True)):
        for mine, theirs in zip(
            target.state_dict().values(), online.state_dict().values(), strict=True
        ):
            mine.lerp_(theirs, weight)
        target.load_state_dict(snapshot(target))
        assert target.obs_norm.is_frozen == is_frozen
    assert_close(target.act(x), online.act(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(2, 3))]
)
def test_torchscript_of_a_users_module(convert, tmp_path):
    net, x = policy(), torch.randn(7, 3) * 30
    convert(net).save(tmp_path / "net.pt")
    assert_close(torch.jit.load(tmp_path / "net.pt")(x), net(x))
    assert type(net[0]) is ObsNorm


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_traced_normalizers_refuse_to_broadcast():
    with pytest.raises(RuntimeError, match="invalid for input"):
        torch.jit.trace(ObsNorm(3), torch.ones(5, 3))(torch.ones(5, 1))
    with pytest.raises(torch.jit.Error, match="trailing shape"):
        torch.jit.script(ObsNorm(3))(torch.ones(5, 1))
