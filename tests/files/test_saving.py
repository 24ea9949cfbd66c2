import io
import json
import os
import pickle
import signal
import zipfile

import gymnasium as gym
import pytest
import safetensors.torch
import torch

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import python
from tests.support.runs import lively_agent, observations, short_run
from tests.support.truth import assert_same, snapshot


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edited(path, **changes):
    torch.save({**torch.load(path), **changes}, path)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 24))


@pytest.mark.parametrize(
    "damage,cause",
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "truncated"),
        (lambda path: path.write_text("hello"), "not written by torch.save"),
        (lambda path: path.write_bytes(pickle.dumps(Touch(path.parent / "ran"))), "not written by"),
        (lambda path: torch.save(Touch(path.parent / "ran"), path), "could run code"),
        (lambda path: torch.save([1, 2], path), "neither a torchnorm agent"),
        (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "does not describe"),
        (lambda path: edited(path, torchnorm_format=4), "format version 4.*upgrade"),
        (lambda path: edited(path, system={}), "checksum"),
        (flip_a_weight, "damaged"),
        (bomb, "limits"),
    ],
)
def test_bad_files_get_one_line_that_names_the_cause(damage, cause, tmp_path):
    torchnorm.save(lively_agent(), tmp_path / "file")
    damage(tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match=cause) as caught:
        torchnorm.load(tmp_path / "file")
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["ppo", "sac", "tqc", "td3"])
def test_agents_go_through_safetensors_and_back(kind, tmp_path):
    agent, path, obs = lively_agent(kind), tmp_path / "a.safetensors", observations(Camera(), 5)
    agent._inheritance = {"targets": {"a": torch.ones(2)}, 3: (b"x", float("inf")), "$tuple": []}
    torchnorm.save(agent, path)
    assert_same(safetensors.torch.load_file(path), dict(agent.state_dict()))
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["torchnorm"])["agent"]["description"]["kind"] == kind
    for loaded in (torchnorm.load(path), lively_agent(kind).load(path)):
        assert_same(loaded.act(obs), agent.act(obs))
        assert_same(loaded._inheritance, agent._inheritance)
    with pytest.raises(torchnorm.CheckpointError, match="activation"):
        lively_agent(kind, activation="elu").load(path)


def test_a_safetensors_file_carries_its_probe(tmp_path):
    agent = lively_agent(env=gym.make("CartPole-v1"))
    torchnorm.save(agent, tmp_path / "a.safetensors", env="CartPole-v1")
    report = torchnorm.verify(tmp_path / "a.safetensors")
    assert report.ok
    assert not report.unchecked


def test_a_bare_safetensors_file_loads_into_an_agent(tmp_path):
    agent = lively_agent()
    safetensors.torch.save_file(agent.state_dict(), tmp_path / "file")
    assert_same(lively_agent().load(tmp_path / "file").state_dict(), agent.state_dict())


def test_damaged_safetensors_are_refused(tmp_path):
    torchnorm.save(lively_agent(), path := tmp_path / "a.safetensors")
    whole = path.read_bytes()
    for content, cause in [
        (whole[:100], "cut-off"),
        (whole[:-1], "cut-off"),
        (whole[:-9] + b"different", "checksum"),
        ((1 << 30).to_bytes(8, "little") + whole[8:], "past the limit"),
    ]:
        path.write_bytes(content)
        with pytest.raises(torchnorm.CheckpointError, match=cause):
            torchnorm.load(path)


def test_a_run_says_that_it_is_no_safetensors_file(tmp_path):
    with pytest.warns(UserWarning, match="save the agent alone"):
        torchnorm.save(short_run("ppo", "CartPole-v1"), tmp_path / "run.safetensors")
    assert "trainer" in torch.load(io.BytesIO((tmp_path / "run.safetensors").read_bytes()))


def test_an_agent_loads_what_a_parallel_wrapper_saved(tmp_path):
    agent = lively_agent()
    torch.save(torch.nn.DataParallel(agent).state_dict(), tmp_path / "file")
    for loaded in (torchnorm.load(tmp_path / "file"), lively_agent().load(tmp_path / "file")):
        assert_same(loaded.state_dict(), agent.state_dict())
    with pytest.raises(torchnorm.CheckpointError, match="activation"):
        lively_agent(activation="elu").load(tmp_path / "file")
    torch.save(dict(torch.nn.DataParallel(agent).state_dict()), tmp_path / "bare")
    assert_same(lively_agent().load(tmp_path / "bare").state_dict(), agent.state_dict())


def test_a_parallel_module_of_the_users_keeps_its_prefix(tmp_path):
    saved, loaded = (torch.nn.DataParallel(torch.nn.Linear(2, 2)) for _ in range(2))
    torch.save(saved.state_dict(), tmp_path / "file")
    assert_same(torchnorm.load(tmp_path / "file", into=loaded).state_dict(), saved.state_dict())


@pytest.mark.parametrize("ending", ["full disk", "kill"])
def test_a_save_that_dies_half_way_leaves_the_previous_file_whole(ending, tmp_path):
    agent = lively_agent()
    torchnorm.save(agent, tmp_path / "file")
    code = """
import resource, signal, sys, torchnorm
agent = torchnorm.load(sys.argv[1])
agent.obs_norm.reset()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[2] == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
torchnorm.save(agent, sys.argv[1])
"""
    result = python("-B", "-c", code, tmp_path / "file", ending, check=False)
    if ending == "kill":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "Any earlier file there is unchanged" in result.stderr
        assert os.listdir(tmp_path) == ["file"]
    assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(agent))


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_file_is_whole_and_on_disk_before_it_replaces_the_previous_one(
    size, tmp_path, monkeypatch
):
    events, fsync, replace = [], os.fsync, os.replace

    def watched_fsync(descriptor):
        events.append(("synced", os.fstat(descriptor).st_size))
        fsync(descriptor)

    def watched_replace(source, target):
        events.append(("renamed", os.path.getsize(source)))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(os, "replace", watched_replace)
    with torchnorm.files.replacing(tmp_path / "file") as file:
        file.write(bytes(size))
        file.write(b"end")
    assert events[:2] == [("synced", size + 3), ("renamed", size + 3)]


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "file")
    torchnorm.save(lively_agent(), tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "file").is_file()
