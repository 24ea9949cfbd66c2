import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm, RunningMeanStd


@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 3)])
@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
def test_any_leading_dimensions_or_none(device, leading, shape):
    norm, x = ObsNorm(shape).to(device), torch.randn(leading + shape)
    rows = x.reshape(-1, *shape)
    assert_close(norm.observe(x), normalized(x, rows))
    assert_close(norm(x), normalized(x, rows))
    assert_statistics(norm, rows)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        read_only,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda a: a[::-1, ::-1],
        lambda a: a.astype(">f4"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(np.longdouble),
        lambda a: a.astype(np.uint32) + 2**31,
        lambda a: a > 5,
    ],
)
def test_arrays_and_lists_come_out_as_float32_tensors(device, convert):
    norm, x = ObsNorm(3).to(device), convert(np.arange(12.0).reshape(4, 3))
    for _ in range(2):
        y = norm.observe(x)
        assert (y.dtype, y.device.type) == (torch.float32, device.type)
        assert_close(y, normalized(x, x))


def test_python_floats_keep_their_digits(device):
    norm = ObsNorm(()).to(device)
    norm.update(1e6 + 0.01)
    assert_close(norm.observe(1e6 + 0.03), 1.0, 1e-3)


@pytest.mark.parametrize(
    "x,mask,error,cause",
    [
        (torch.ones(8, 1), None, ValueError, r"trailing shape \(4,\), got \(8, 1\)"),
        (np.ones((4, 8)), None, ValueError, "trailing shape"),
        (1.0, None, ValueError, "trailing shape"),
        (torch.ones(4, dtype=torch.complex64), None, TypeError, "real numbers"),
        (np.array(list("abcd")), None, TypeError, "real numbers"),
        (np.ma.ones(4), None, TypeError, "masked array"),
        ({"a": 1}, None, TypeError, "Dict space"),
        (None, None, TypeError, "NoneType"),
        (torch.ones(8, 4), torch.ones(4), ValueError, "mask needs one value per row"),
        (torch.ones(8, 4), torch.ones(8, 4), ValueError, "mask needs one value per row"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(device, x, mask, error, cause):
    norm = ObsNorm(4).to(device)
    norm.observe(torch.randn(3, 4))
    before = snapshot(norm)
    for verb in (norm.observe, norm.update):
        with pytest.raises(error, match=cause):
            verb(x, mask)
    assert_same(snapshot(norm), before)


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ({"eps": -1}, "eps must be"),
        ({"eps": float("nan")}, "eps must be"),
        ({"eps": "1e-8"}, "eps must be"),
        ({"clip": 0}, "clip must be"),
        ({"clip": float("inf")}, "or None"),
        ({"momentum": 2}, "momentum must be"),
        ({"momentum": 0.1, "until": 5}, "Use one"),
        ({"channel_dim": 1}, "outside the shape"),
        ({"keys": ["a"]}, "need a dict"),
        ({"shape_or_space": 0}, "1 or more"),
        ({"shape_or_space": 2.5}, "an int"),
        ({"shape_or_space": gym.spaces.Discrete(3)}, "needs a Box"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ObsNorm(**{"shape_or_space": 4, **arguments})


def test_merge_equals_seeing_everything():
    x, parts = torch.randn(50, 3).double() + 1e6, [RunningMeanStd(3) for _ in range(4)]
    parts[1].update(x[:7])
    parts[3].update(x[7:])
    for part in parts[1:]:
        parts[0].merge(part)
    assert_statistics(parts[0], x)
    with pytest.raises(ValueError, match=r"Cannot merge.*\(1,\)"):
        parts[0].merge(RunningMeanStd(1))


def test_output_follows_a_stream_that_jumps_only_with_momentum():
    forgetful, steady = ObsNorm(1, momentum=0.05), ObsNorm(1)
    for mean, std in [(0, 1)] * 300 + [(500, 20)] * 300:
        x = torch.randn(512, 1) * std + mean
        followed, lagging = forgetful.observe(x), steady.observe(x)
    assert abs(followed.mean()) < 0.15
    assert abs(followed.std() - 1) < 0.1
    assert lagging.mean() > 0.9


def test_until_counts_images_not_pixels():
    norm = ObsNorm((3, 4, 4), channel_dim=0, until=5)
    for _ in range(8):
        norm.update(torch.rand(3, 4, 4))
    assert norm.running_count.tolist() == [5 * 16] * 3


@pytest.mark.parametrize("shape,channel_dim", [((3, 1), 0), ((3, 1, 1), 0), ((4, 3, 1), 1)])
def test_dimensions_of_size_1_after_the_channels_do_not_broadcast(device, shape, channel_dim):
    x = torch.randn(5, *shape)
    y = ObsNorm(shape, channel_dim=channel_dim).to(device).observe(x)
    assert y.shape == x.shape
    assert_close(y.reshape(-1, 3), normalized(x.reshape(-1, 3), x.reshape(-1, 3)))


def test_a_memory_format_leaves_the_statistics_usable():
    norm, x = ObsNorm((2, 3, 4, 5)), torch.randn(6, 2, 3, 4, 5)
    assert_close(norm.to(memory_format=torch.channels_last).observe(x), normalized(x, x))


def test_nan_in_a_state_of_parameters_is_refused():
    state = {name: torch.nn.Parameter(value) for name, value in ObsNorm(2).state_dict().items()}
    state["running_var"].data[0] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        ObsNorm(2).load_state_dict(state)


def test_std_offset_and_std_floor_complete_the_divisor(device):
    x = torch.randn(50, 3).double() * torch.tensor([0.01, 1, 9])
    norm = ObsNorm(3, eps=0.001, std_offset=0.01, std_floor=0.5).to(device)
    divisor = ((x.var(0, correction=0) + 0.001).sqrt() + 0.01).clamp(min=0.5)
    assert_close(y := norm.observe(x), (x - x.mean(0)) / divisor, 1e-12)
    assert_close(norm.inverse(y), x, 1e-12)


def test_unusual_settings_show_in_repr_but_leave_the_structure_alone():
    norm = ObsNorm({"a": 3}, std_offset=0.01, clip=None)
    norm.std_floor = 0.5
    assert (norm.std_offset, norm.std_floor) == (0.01, 0.5)
    assert "ObsNorm(shape=(3,), std_offset=0.01, std_floor=0.5, clip=None)" in repr(norm)
    assert norm["a"].extra_repr() == ObsNorm(3).extra_repr()
    assert repr(ObsNorm(3)) == repr(ObsNorm(3, clip=2).to("meta")) == "ObsNorm(shape=(3,))"


def test_update_from_moments_equals_seeing_the_samples():
    x, stats = torch.randn(50, 3).double() + 1e3, RunningMeanStd(3)
    stats.update(x[:7])
    stats.update_from_moments(x[7:].mean(0), x[7:].var(0, correction=0).numpy(), 43)
    for bad in ((np.zeros(2), 1, 1), (0, -1, 1), (np.nan, 1, 1)):
        with pytest.raises(ValueError, match="Cannot use"):
            stats.update_from_moments(*bad)
    stats.freeze().update_from_moments(0, 1, 9)
    assert_statistics(stats, x)
