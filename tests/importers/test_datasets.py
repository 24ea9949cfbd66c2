"""`from_dataset_statistics`, against each library's formula in float64."""

import json

import numpy as np
import pytest
import torch

from torchnorm import CheckpointError
from torchnorm.importers import from_dataset_statistics

CHUNKS = np.random.default_rng(0).normal([0, 50, 0.1], [1e-3, 20, 0], (500, 4, 3))
CHUNKS = CHUNKS.astype(np.float32).astype(float)


def statistics(x):
    low, high = np.quantile(x, [0.01, 0.99], axis=0)
    found = {"mean": x.mean(0), "std": x.std(0), "min": x.min(0), "max": x.max(0)}
    return found | {"q01": low, "q99": high}


def written(path, x, library=None, encoding="utf-8", **changes):
    entries = {"action": {name: v.tolist() for name, v in statistics(x).items()} | changes}
    path.write_text(
        json.dumps({"norm_stats": entries} if library == "openpi" else entries), encoding
    )
    return path


def expected(x, library, mode):
    known = statistics(x)
    if mode == "mean_std" and library == "gr00t":
        return np.where(known["std"] > 0, (x - known["mean"]) / known["std"].clip(1e-30), x)
    if mode == "mean_std":
        return (x - known["mean"]) / (known["std"] + (1e-6 if library == "openpi" else 1e-8))
    low, high = (known[name] for name in (("min", "max") if mode == "min_max" else ("q01", "q99")))
    width = high - low + 1e-6 if library == "openpi" else np.where(high > low, high - low, 1e-8)
    return (2 * (x - low) / width - 1) * ((high > low) | (library != "gr00t"))


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
@pytest.mark.parametrize("library", ["lerobot", "gr00t", "openpi"])
@pytest.mark.parametrize("x", [CHUNKS, CHUNKS[:, 0]], ids=["chunks", "steps"])
def test_each_library_has_its_formula_also_for_a_constant_feature(x, library, mode, tmp_path):
    path = written(tmp_path / "stats.json", x, library)
    norm = from_dataset_statistics(
        path, "action", mode, library=None if library == "openpi" else library
    )
    found = norm.observe(torch.from_numpy(x))
    np.testing.assert_allclose(found, expected(x, library, mode), atol=1e-6)
    np.testing.assert_allclose(norm.inverse(found), x, atol=1e-12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_without_a_constant_feature_no_library_is_needed(encoding, tmp_path):
    path = written(tmp_path / "stats.json", x := CHUNKS[:, 0, :2], encoding=encoding)
    found = from_dataset_statistics(path, "action", "min_max")(torch.from_numpy(x))
    np.testing.assert_allclose(found, expected(x, "gr00t", "min_max"), atol=1e-6)


@pytest.mark.parametrize(
    "key,mode,changes,message",
    [
        ("actions", "min_max", {}, "no key 'actions', but 'action'"),
        ("action", "quantiles", {"q01": None}, "modes ..mean_std., .min_max"),
        ("action", "min_max", {}, "feature 2 is constant.*library="),
        ("action", "min_max", {"max": [1, 2]}, "shapes"),
        ("action", "min_max", {"min": [9, 0, 0]}, "Feature 0 has the range 9 to"),
        ("action", "mean_std", {"std": [1, float("nan"), 1]}, "Feature 1 has the range nan"),
    ],
)
def test_a_file_that_does_not_serve_is_refused_by_cause(key, mode, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        from_dataset_statistics(written(tmp_path / "s.json", CHUNKS[:, 0], **changes), key, mode)


def test_a_cameras_statistics_apply_to_each_channel(tmp_path):
    path = written(tmp_path / "stats.json", CHUNKS[:, 0, :2, None, None])
    norm, image = from_dataset_statistics(path, "action", "mean_std"), CHUNKS[:6, :, :2]
    scaled = (image - CHUNKS[:, 0, :2].mean(0)) / (CHUNKS[:, 0, :2].std(0) + 1e-8)
    np.testing.assert_allclose(norm(image), scaled, atol=1e-5)
