"""No save destroys training, or leaves a file that does not open."""

import os
import shutil
import threading

import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.processes import ROOT
from tests.support.runs import short_run
from torchnorm.files import atomic
from torchnorm.training import resume


def module():
    return nn.Sequential(torchnorm.ObsNorm(3), nn.Linear(3, 1))


def loop(path):
    optimizer = torch.optim.Adam((own := module()).parameters())
    torchnorm.save(own, path, state={"optimizer": optimizer})


RUNS = {
    "a trainer's run": lambda path: torchnorm.save(short_run("sac", "Pendulum-v1"), path),
    "a loop": loop,
    "an SB3 model": lambda path: shutil.copy(ROOT / "tests/data/release_3/sb3_model.zip", path),
    "a checkpoint of rsl_rl": lambda path: shutil.copy(
        ROOT / "tests/data/robots/rsl_rl-6.1.0-raw/model_1.pt", path
    ),
}


@pytest.mark.parametrize("held", RUNS)
def test_a_run_is_replaced_by_less_only_on_request(held, tmp_path):
    RUNS[held](path := tmp_path / "run.pt")
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match=f"holds {held}.*overwrite=True"):
        torchnorm.save(module(), path)
    assert path.read_bytes() == before
    torchnorm.save(module(), path, overwrite=True)
    torchnorm.save(module(), path)
    assert path.read_bytes() != before


def test_a_resumed_run_without_a_file_says_so(tmp_path):
    short_run("ppo", "CartPole-v1", out=tmp_path / "run.pt").learn(10)
    with pytest.warns(UserWarning, match="without out="):
        resume(tmp_path / "run.pt", progress=False).learn(10)


def test_statistics_that_no_load_takes_are_not_saved(tmp_path):
    torchnorm.save(own := module(), path := tmp_path / "a.pt")
    own[0].running_mean[0] = torch.nan
    with pytest.raises(ValueError, match="would not open"), pytest.warns(RuntimeWarning):
        torchnorm.save(own, path)
    assert torchnorm.load(path, into=own)[0].running_mean[0] == 0


def test_a_file_opens_although_a_thread_wrote_to_all_that_it_holds(tmp_path):
    own, replay, stop = nn.Linear(999, 999), np.zeros(1 << 21), threading.Event()

    def train():
        while not stop.is_set():
            replay[::999] += 1
            own.weight.data[::9] += 1

    (thread := threading.Thread(target=train)).start()
    try:
        for state in None, {"replay": replay}:
            for _ in range(3):
                torchnorm.save(own, tmp_path / "a.pt", state=state)
                filled = state and {"replay": None}
                torchnorm.load(tmp_path / "a.pt", into=nn.Linear(999, 999), state=filled)
    finally:
        stop.set()
        thread.join()
    assert filled["replay"].any()


@pytest.mark.parametrize("busy_calls", [2, 99])
def test_a_file_that_another_program_holds_open_loses_no_save(busy_calls, tmp_path, monkeypatch):
    torchnorm.save(nn.Linear(1, 1), path := tmp_path / "a.pt")
    replace, calls, newer = os.replace, [], nn.Linear(1, 1)

    def busy(*paths):
        calls.append(paths)
        if len(calls) <= busy_calls:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)
    if busy_calls == 99:
        with pytest.raises(OSError, match=r"the new file is a\.new_"):
            torchnorm.save(newer, path)
        (path,) = tmp_path.glob("a.new_*.pt")
    else:
        torchnorm.save(newer, path)
    assert torchnorm.load(path, into=nn.Linear(1, 1)).weight == newer.weight
