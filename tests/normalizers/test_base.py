"""The state: what survives saving, casting and copying, and what is refused."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support.truth import assert_close, assert_same, assert_statistics, snapshot
from tests.support.user_module import EveryNormalizer
from torchnorm import ObsNorm, PopArt, RewardNorm, frozen


def trained():
    norm = ObsNorm(4, eps=1e-3, clip=2.0)
    norm.update(torch.randn(30, 4) * 3 + 5)
    return norm


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_count_survives_a_save():
    norm, loaded = ObsNorm(()), ObsNorm(())
    norm.update(torch.zeros(1000))
    loaded.load_state_dict(through_a_file(norm.state_dict()))
    loaded.update(10.0)
    assert loaded.running_mean.item() == pytest.approx(10 / 1001, rel=1e-15)


def test_loading_brings_the_formula_and_the_freeze_flag():
    norm, loaded, x = trained().freeze(), ObsNorm(4, clip=None), torch.randn(9, 4) * 20
    loaded.load_state_dict(through_a_file(norm.state_dict()))
    assert (loaded.eps, loaded.clip, loaded.is_frozen) == (1e-3, 2.0, True)
    assert_same(loaded.observe(x), norm(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))])
def test_copies_made_inside_frozen_learn_on_their_own(clone):
    norm = trained()
    before = snapshot(norm)
    with frozen(norm), torch.inference_mode():
        twin = clone(norm)
    twin.update(torch.ones(5, 4, requires_grad=True))
    twin.update(torch.ones(5, 4))
    assert twin.running_count[0] == 40
    assert_same(snapshot(norm), before)


def test_frozen_nests_survives_errors_and_is_not_saved():
    norm, loaded = trained(), ObsNorm(4)
    with pytest.raises(ZeroDivisionError), frozen(nn.Sequential(norm, norm)):
        with frozen(norm):
            loaded.load_state_dict(norm.state_dict())
        norm.load_state_dict(loaded.state_dict())
        norm.update(torch.ones(4))
        _ = 1 / 0
    for module in (norm, loaded):
        module.update(torch.ones(4))
        assert module.running_count[0] == 31


@pytest.mark.parametrize("cast", ["half", "float", "bfloat16"])
def test_casts_leave_the_state_alone(cast):
    norm = trained()
    before, address = snapshot(norm), norm.running_mean.data_ptr()
    getattr(nn.Sequential(norm), cast)()
    assert_same(snapshot(norm), before)
    assert norm.running_mean.data_ptr() == address
    assert norm.to("meta", torch.float16).running_var.dtype == torch.float64


def test_buffers_keep_their_addresses_and_take_no_gradient(device):
    norm = trained().to(device)
    addresses = [buffer.data_ptr() for buffer in norm.buffers()]
    x = torch.randn(5, 4, requires_grad=True)
    y = norm.observe(x)
    scale = (norm.running_var + 1e-3).rsqrt()
    norm.update(x)
    y.sum().backward()
    assert_close(x.grad, scale * (y.abs() < 2))
    norm.merge(trained())
    norm.reset()
    norm.load_state_dict(trained().state_dict())
    assert [buffer.data_ptr() for buffer in norm.buffers()] == addresses
    assert not any(buffer.requires_grad for buffer in norm.buffers())


def test_state_stays_usable_after_inference_mode(device):
    with torch.inference_mode():
        agent = nn.ModuleList([ObsNorm(4), RewardNorm()]).to(device)
        agent[0].update(torch.randn(8, 4))
        agent[1].update(torch.randn(8), False)
        state = snapshot(agent)
    for assign in (False, True, False):
        agent.load_state_dict(state, assign=assign)
        agent[0].update(torch.randn(8, 4, requires_grad=True))
        agent[1].reset_returns()
    assert not any(buffer.is_inference() for buffer in agent.buffers())


@pytest.mark.parametrize("assign", [True, False])
def test_module_built_on_meta_loads_and_learns(assign):
    with torch.device("meta"):
        norm = ObsNorm(4)
    if not assign:
        norm.to_empty(device="cpu")
    norm.load_state_dict(trained().state_dict(), assign=assign)
    norm.update(torch.ones(4))
    assert norm.running_count[0] == 31


def skipping_init():
    class Policy(EveryNormalizer):
        def __init__(self, device):
            super().__init__()

    return nn.utils.skip_init(Policy)


def built_on_meta():
    with torch.device("meta"):
        return EveryNormalizer()


def pickled_by_release_1(**options):
    path = Path(__file__).parents[1] / "data" / "release_1" / "user_module.pt"
    return torch.load(path, weights_only=False, **options)


def used():
    module = EveryNormalizer()
    module(torch.randn(4, 3))
    module.flat.freeze().clip = 5
    return module


def assert_as_constructed(module):
    fresh, x = EveryNormalizer(), torch.randn(4, 3) * 100
    module.popart.layer.load_state_dict(fresh.popart.layer.state_dict())
    assert_same(module(x), fresh(x))
    assert_same(snapshot(module), snapshot(fresh))


@pytest.mark.parametrize(
    "build",
    [
        built_on_meta,
        lambda: copy.deepcopy(built_on_meta()),
        skipping_init,
        used,
        lambda: used().to("meta"),
        pickled_by_release_1,
        lambda: pickled_by_release_1().to("meta"),
    ],
)
def test_to_empty_alone_leaves_normalizers_as_constructed(build):
    assert_as_constructed(build().to_empty(device="cpu"))


@pytest.mark.parametrize("build", [used, pickled_by_release_1])
def test_reset_parameters_restores_settings_and_state_in_place(build):
    module = build()
    module.flat.eps = 1
    addresses = [buffer.data_ptr() for buffer in module.flat.buffers()]
    for child in module.children():
        getattr(child, "reset_parameters", lambda: None)()
    assert [buffer.data_ptr() for buffer in module.flat.buffers()] == addresses
    assert_as_constructed(module)


def test_reset_parameters_leaves_poparts_layer_to_its_own_reset():
    norm = PopArt(nn.Linear(2, 1))
    norm.update(torch.randn(9) * 50 + 7)
    before = snapshot(norm.layer)
    norm.reset_parameters()
    assert_same(snapshot(norm.layer), before)


def test_an_old_pickle_read_without_values_says_that_its_settings_are_lost():
    module = pickled_by_release_1(map_location="meta")
    with pytest.warns(RuntimeWarning, match="settings are lost"):
        module.to_empty(device="cpu")
    assert module.flat.observe(torch.tensor([[0.0] * 3, [100.0] * 3]))[1].tolist() == [1, 1, 1]
    assert (module.flat.eps, module.flat.clip) == (ObsNorm(3).eps, ObsNorm(3).clip)


def test_assigned_state_is_the_one_that_learns():
    norm, data = trained(), torch.randn(12, 4)
    norm.observe(data)
    norm.load_state_dict({k: v.float() for k, v in ObsNorm(4).state_dict().items()}, assign=True)
    norm.observe(data)
    assert_statistics(norm, data)


def test_state_is_finite_floats_that_safetensors_takes(tmp_path):
    def agent():
        norm = ObsNorm(4, clip=None)
        return nn.ModuleList([nn.Sequential(norm), nn.Sequential(norm), RewardNorm(num_envs=2)])

    saved, loaded = agent(), agent()
    saved[0][0].update(torch.randn(5, 4))
    assert all(t.dtype == torch.float64 and t.isfinite().all() for t in saved.buffers())
    safetensors.torch.save_model(saved, tmp_path / "agent.safetensors")
    safetensors.torch.load_model(loaded, tmp_path / "agent.safetensors")
    assert_same(snapshot(loaded), snapshot(saved))


DAMAGE = [
    ("running_var", lambda t: t[:3], "expected shape"),
    ("running_var", lambda t: -t, "negative"),
    ("running_count", lambda t: -t, "negative"),
    ("running_count", lambda t: t.long(), "floating-point"),
    ("running_mean", lambda t: t * torch.nan, "NaN"),
    ("running_mean", lambda t: t.tolist(), "floating-point"),
    ("running_count", None, "missing"),
    ("settings", lambda t: t.half(), "infinity"),
    ("settings", lambda t: torch.cat([t[:1] + 1, t]), "format version 2"),
    ("settings", lambda t: torch.cat([t[:1], -t[1:]]), "eps must be"),
]


@pytest.mark.parametrize("name,damage,cause", DAMAGE)
def test_damaged_state_is_refused_by_name_and_changes_nothing(name, damage, cause):
    state, norm = nn.Sequential(trained()).state_dict(), trained()
    before, value = snapshot(norm), state.pop(f"0.{name}")
    if damage:
        state[f"0.{name}"] = damage(value)
    with pytest.raises(RuntimeError, match=f"'0.{name}'.*{cause}"):
        nn.Sequential(norm).load_state_dict(state, strict=False)
    assert_same(snapshot(norm), before)


def test_state_without_statistics_is_reported_as_missing():
    with pytest.raises(RuntimeError, match=r"Missing key.*running_mean"):
        nn.Sequential(ObsNorm(4)).load_state_dict({})


def test_state_of_another_kind_is_refused():
    with pytest.raises(RuntimeError, match="another kind"):
        ObsNorm(()).load_state_dict(RewardNorm().state_dict())


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_bad_values_warn_once(backend, monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", backend)
    norm, loaded = trained(), ObsNorm(4)
    with pytest.warns(RuntimeWarning, match="kept 4 NaN"):
        norm.observe(torch.full((4,), torch.nan))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        norm.observe(torch.full((4,), torch.inf))
        loaded.load_state_dict(norm.state_dict())
        loaded.state_dict()
    assert loaded.skipped == 8


def test_observe_in_eval_mode_does_not_learn_and_warns_without_data():
    norm = ObsNorm(4).eval()
    with pytest.warns(UserWarning, match="has seen no data"):
        norm.observe(torch.ones(4))
    norm.update(torch.ones(4))
    norm.observe(torch.ones(4))
    assert norm.running_count[0] == 1
