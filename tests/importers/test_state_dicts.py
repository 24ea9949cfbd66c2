"""Statistics gathered by the real libraries."""

import numpy as np
import pytest
import torch
from rl_games.algos_torch.running_mean_std import RunningMeanStd
from rsl_rl.modules import EmpiricalNormalization
from skrl.resources.preprocessors.torch import RunningStandardScaler
from tensordict import TensorDict
from torchrl.envs.transforms import VecNormV2

from tests.support.truth import assert_close
from torchnorm import CheckpointError
from torchnorm.importers import from_state_dict
from torchnorm.importers.survey import statistics_in


def batch():
    return torch.randn(50, 3) * torch.tensor([1e-4, 1, 30]) + torch.tensor([0.5, -2, 9])


def rsl_rl():
    module = EmpiricalNormalization(3)
    return module, module.update, module, {}


def rl_games():
    module = RunningMeanStd((3,))
    return module, module, lambda x: module.eval()(x), {}


def skrl():
    module = RunningStandardScaler(3, device="cpu")
    return module, lambda x: module(x, train=True), module, {}


def torchrl(decay):
    module = VecNormV2(["obs"], decay=decay, reduce_batch_dims=True)

    def step(x):
        data = TensorDict(
            obs=x * torch.tensor([1e-2, 1, 1]) - torch.tensor([5e-3, 0, 0]), batch_size=[50]
        )
        return module._step(data, data)["obs"]

    def apply(x):
        return module.freeze()._step(None, TensorDict(obs=x, batch_size=[50]))["obs"]

    return module, step, apply, {"decay": decay}


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "peer", [rsl_rl, rl_games, skrl, lambda: torchrl(0.999), lambda: torchrl(1.0)]
)
def test_imported_statistics_give_the_peers_outputs(peer, from_file, tmp_path):
    module, learn, apply, options = peer()
    for _ in range(200):
        learn(batch())
    state = {"model": torch.nn.Sequential(torch.nn.BatchNorm1d(3), module).state_dict()}
    torch.save({**state, "best": np.float32(3), "config": range(3)}, tmp_path / "file")
    norm = from_state_dict(tmp_path / "file" if from_file else state, **options)
    x = batch() * torch.tensor([1e-4 if options else 1, 3, 1])
    assert_close(norm(x), apply(x))


def named(peer, *names):
    """A checkpoint whose normalizers have the means 1, 2, ..., in the order of their names."""
    state = {}
    for number, name in enumerate(names, 1):
        module, learn, *_ = peer()
        learn(torch.full((100_000, 3), float(number)))
        state |= {f"{name}.{key}": value for key, value in module.state_dict().items()}
    return state


def number_of(norm):
    return round(float(norm.running_mean[0]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "peer,others,actors",
    [
        (rl_games, ["model.value_mean_std", "reward_mean_std"], "model.running_mean_std"),
        (rl_games, ["assymetric_vf_nets.model.running_mean_std"], "model.running_mean_std"),
        (rl_games, ["amp_input_mean_std"], "running_mean_std"),
        (rsl_rl, ["critic_obs_norm_state_dict"], "obs_norm_state_dict"),
        (rsl_rl, ["privileged_obs_norm_state_dict"], "obs_norm_state_dict"),
        (rsl_rl, ["actor_critic.critic_obs_normalizer"], "actor_critic.actor_obs_normalizer"),
        (rsl_rl, ["critic_state_dict.obs_normalizer"], "actor_state_dict.obs_normalizer"),
        (rsl_rl, ["teacher_obs_normalizer", "rnd.state_normalizer"], "student_obs_normalizer"),
        (skrl, ["value_preprocessor", "amp_state_preprocessor"], "state_preprocessor"),
        (skrl, ["value_preprocessor", "state_preprocessor"], "observation_preprocessor"),
    ],
)
def test_the_actors_normalizer_is_the_default(peer, others, actors):
    state = named(peer, *others, actors)
    assert number_of(from_state_dict(state)) == len(others) + 1
    assert number_of(from_state_dict(state, others[0] + ".")) == 1


@pytest.mark.parametrize("name", ["model.value_mean_std", "assymetric_vf_nets.running_mean_std"])
def test_a_critics_normalizer_comes_with_a_warning(name):
    with pytest.warns(UserWarning, match=f"no normalizer of the actor's.*{name}"):
        from_state_dict(named(rl_games, name))


def test_equals_need_a_prefix():
    state = named(skrl, "left.state_preprocessor", "right.state_preprocessor")
    for prefix in (None, "other", "state_preprocessor"):
        with pytest.raises(ValueError, match=r"prefix=.*'left.state_prep.*'right.state_prep"):
            from_state_dict(state, prefix)
    assert number_of(from_state_dict(state, "right")) == 2
    with pytest.raises(ValueError, match="no statistics"):
        from_state_dict(torch.nn.BatchNorm1d(3).state_dict())


@pytest.mark.parametrize("count", [{}, {"count": torch.tensor(0)}])
def test_statistics_without_a_count_outweigh_new_rows(count):
    module, x = EmpiricalNormalization(3), batch()
    module.update(batch())
    state = {key: value for key, value in module.state_dict().items() if key != "count"} | count
    with pytest.warns(UserWarning, match="how many samples"):
        norm = from_state_dict(state)
    norm.update(x[:2])
    assert_close(norm(x), module(x))
    assert from_state_dict(state, count=50).running_count.tolist() == [50] * 3


@pytest.mark.parametrize("peer,name", [(skrl, "running_variance"), (rl_games, "running_var")])
def test_an_infinite_variance_gives_the_peers_outputs(peer, name):
    (module, learn, apply, _), x = peer(), batch()
    learn(batch())
    getattr(module, name)[1], module.running_mean[1] = np.inf, 1e32
    with pytest.warns(UserWarning, match=r"infinite in 1 features, such as \[1\]"):
        norm = from_state_dict(module.state_dict())
    assert_close(norm(x), apply(x))


def test_inverse_matches_skrls_once_its_input_is_clamped():
    module, learn, *_ = skrl()
    learn(batch())
    norm, y = from_state_dict(module.state_dict()), torch.full((1, 3), 9.0)
    assert_close(norm.inverse(y.clamp(-norm.clip, norm.clip)), module(y, inverse=True), 1e-4)


def test_torchs_older_format_opens_and_is_refused_when_cut_off(tmp_path):
    (module, learn, apply, _), x, path = rl_games(), batch(), tmp_path / "file"
    learn(batch())
    content = ({"other": torch.ones(5, dtype=torch.int8)}, module.state_dict())
    torch.save(content, path, _use_new_zipfile_serialization=False)
    assert_close(from_state_dict(path)(x), apply(x))
    whole = path.read_bytes()
    for size in (300, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="cut-off download"):
            from_state_dict(path)


def test_tensors_that_unpack_past_the_limit_are_refused(tmp_path, monkeypatch):
    torch.save(named(skrl, "state_preprocessor"), tmp_path / "file")
    monkeypatch.setattr("torchnorm.files.foreign.MAX_TENSOR_BYTES", 30)
    with pytest.raises(CheckpointError, match="past the limit"):
        from_state_dict(tmp_path / "file")


EXTRAS = {
    "a whole module": lambda: torch.nn.Linear(2, 2),
    "a complex tensor": lambda: torch.ones(3, dtype=torch.complex128),
    "a float8 tensor": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "a quantized tensor": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "a sparse tensor": lambda: torch.eye(3).to_sparse(),
    "an empty tensor and a view": lambda: [torch.ones(0), torch.ones(9)[4::2]],
    "arrays and objects": lambda: [np.ones(3), range(3), torch.Size([2]), torch.device("cpu")],
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("extra", EXTRAS)
def test_both_of_torchs_formats_import_whatever_else_they_hold(extra, is_zip, tmp_path):
    module, learn, apply, _ = rsl_rl()
    learn(x := batch())
    content = {"before": EXTRAS[extra](), "model": module.state_dict(), "after": EXTRAS[extra]()}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    assert_close(from_state_dict(tmp_path / "file")(x), apply(x))


def test_sample_factory_is_not_taken_for_rl_games():
    stats = {"running_mean": torch.ones(3), "running_var": torch.ones(3), "count": torch.ones(1)}
    prefix = "obs_normalizer.running_mean_std.running_mean_std.obs"
    state = {"model": {f"{prefix}.{name}": value for name, value in stats.items()}}
    assert statistics_in("a.pth", state, torch.as_tensor)[0].what.startswith("Sample Factory, ")
