"""A run's file is never lost to another run, an interruption or a limit."""

import errno
import functools
import json
import os
import signal
import sys
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import python
from tests.support.runs import At, lively_agent, short_run
from tests.support.sb3_models import Playback
from tests.support.truth import assert_same
from torchnorm.cli import main
from torchnorm.files import archive
from torchnorm.training import Callback, SaveCheckpoints, resume


def run(out, **options):
    return short_run("ppo", "CartPole-v1", out=out, **options)


def steps_in(path):
    return archive.read(path)["trainer"]["steps"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_runs_never_write_one_file_together(overwrite, tmp_path):
    second = run(tmp_path / "run", overwrite=overwrite)

    def intrude():
        with pytest.raises(FileExistsError, match="Another run"):
            second.learn(7)

    run(tmp_path / "run", callbacks=[At(5, intrude)]).learn(10)
    assert steps_in(tmp_path / "run") == 10
    if overwrite:
        second.learn(7)
    else:
        with pytest.raises(FileExistsError, match="exists"):
            second.learn(7)
    assert steps_in(tmp_path / "run") == (7 if overwrite else 10)


def test_a_stale_resume_leaves_a_later_file_alone(tmp_path):
    path = tmp_path / "run"
    run(path).learn(10)
    stale = resume(path, out=path, progress=False)
    resume(path, out=path, progress=False).learn(50)
    with pytest.raises(FileExistsError, match="changed by something else"):
        stale.learn(5)
    assert steps_in(path) == 60


def test_a_file_replaced_during_a_run_stays_and_the_run_is_saved_beside_it(tmp_path):
    other = lively_agent()
    replace = At(5, lambda: torchnorm.save(other, tmp_path / "run.pt", overwrite=True))
    with pytest.raises(FileExistsError, match=r"saved as .*run\.step_10"):
        run(tmp_path / "run.pt", callbacks=[replace]).learn(10)
    assert_same(torchnorm.load(tmp_path / "run.pt").state_dict(), other.state_dict())
    assert steps_in(next(tmp_path.glob("run.step_10*"))) == 10


def test_a_run_keeps_its_file_whatever_happens_to_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = run("a/run").learn(5)
    os.rename("a", "moved")
    monkeypatch.chdir("moved")
    trainer.learn(5)  # the file is gone
    torchnorm.save(trainer, tmp_path / "a" / "run")
    (tmp_path / "a" / "copy").write_bytes((tmp_path / "a" / "run").read_bytes())
    os.replace(tmp_path / "a" / "copy", tmp_path / "a" / "run")  # another inode, the same content
    trainer.learn(5)
    assert (steps_in(tmp_path / "a" / "run"), steps_in("run")) == (15, 5)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run("~/run", log_dir="~/logs").learn(5)
    resume("~/run", out="~/run", log_dir="~/logs", progress=False).learn(5)
    assert os.listdir(tmp_path) == ["home"] and steps_in(tmp_path / "home" / "run") == 10


def test_a_read_only_file_is_not_replaced(tmp_path):
    trainer = run(tmp_path / "run").learn(5)
    (tmp_path / "run").chmod(0o444)
    for write in (trainer.learn, lambda: torchnorm.save(trainer, tmp_path / "run")):
        with pytest.raises(PermissionError, match="read-only"):
            write()
    assert steps_in(tmp_path / "run") == 5


def test_a_save_removes_what_killed_saves_left_but_not_a_running_ones(tmp_path):
    (tmp_path / ".file.0123abcd.partial").write_bytes(b"half")
    with torchnorm.files.replacing(tmp_path / "file") as running:
        running.write(b"slow")
        running.flush()
        torchnorm.save(lively_agent(), tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"slow"


def test_an_interrupt_of_the_whole_process_group_saves_a_run_with_workers(tmp_path):
    code = """
import os, signal, sys
from tests.support.runs import At, short_run
run = lambda out, **options: short_run("ppo", "CartPole-v1", out=out, **options)
os.setpgrp()
interrupt = At(40, lambda: os.killpg(0, signal.SIGINT))
trainer = run(sys.argv[1], num_envs=2, vectorize="async", callbacks=[interrupt])
try:
    trainer.learn()
except KeyboardInterrupt:
    trainer.learn(10)  # the workers are still there
"""
    python("-c", code, tmp_path / "run")
    assert steps_in(tmp_path / "run") == 50


def interrupting_env():
    class Impatient(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            for _ in range(2 * (self.steps == 70)):
                signal.raise_signal(signal.SIGINT)
            return self.env.step(action)

    return Impatient(gym.make("CartPole-v1"))


def test_after_two_interrupts_the_message_names_the_step_in_the_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    arguments = "train ppo --env-fn tests.training.test_out_file:interrupting_env"
    arguments += " --checkpoint-every 3e1 --total-timesteps=1e6 --no-progress"
    with pytest.raises(SystemExit):
        main([*arguments.split(), "--out", str(tmp_path / "run")])
    assert "The file is at step 60." in capsys.readouterr().err
    assert archive.read(tmp_path / "run")["trainer"]["config"]["total_timesteps"] == 1_000_000


class ManyKeys(Camera):
    def __init__(self):
        self.observation_space = gym.spaces.Dict({f"k{i}": gym.spaces.Box(0, 1) for i in range(23)})
        self.action_space = gym.spaces.Discrete(2)

    def state_dict(self):
        return self.look()

    def load_state_dict(self, state):
        assert len(state) == 23

    def look(self):
        return dict.fromkeys(self.observation_space, np.float32([self.np_random.random()]))

    def step(self, action):
        return self.look(), 1.0, False, False, {}


def test_the_tensors_in_a_file_do_not_grow_with_the_environments(tmp_path):
    counts = []
    for envs in (3, 30):
        short_run("ppo", env_fn=ManyKeys, num_envs=envs, out=tmp_path / f"{envs}").learn(2 * envs)
        counts.append(len(zipfile.ZipFile(tmp_path / f"{envs}").namelist()))
    assert counts[0] == counts[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*not exact")
def test_4096_environments_with_23_keys_resume(tmp_path):
    short_run(
        "ppo", env_fn=ManyKeys, num_envs=4096, total_timesteps=10**6, out=tmp_path / "run"
    ).learn(1)
    assert resume(tmp_path / "run", env_fn=ManyKeys, device="cpu").steps == 4096


def test_what_would_not_open_is_not_written(tmp_path, monkeypatch):
    trainer = run(tmp_path / "run").learn(5)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "MAX_MEMBERS", 9)
        with pytest.raises(ValueError, match="would not open"):
            trainer.learn(5)
    assert steps_in(tmp_path / "run") == 5


class Configured(Camera):
    def __init__(self, setting=None):
        super().__init__()
        self.setting = setting

    def step(self, action):
        if self.setting == "restless" or isinstance(self.setting, int):
            self.setting = self.steps
        return super().step(action)


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "setting", [np.nan, [{"a": np.nan}], "restless", containing_itself(), [0.1] * 300_000], ids=type
)
def test_a_run_resumes_on_its_very_environment_whatever_its_arguments(setting, tmp_path):
    env = Configured(setting)
    short_run("ppo", env_fn=lambda: env, out=tmp_path / "run").learn(5)
    assert resume(tmp_path / "run", env_fn=lambda: env).steps == 5


def test_an_environment_without_its_time_limit_is_made_again_without_it(tmp_path):
    run(tmp_path / "run", env_kwargs={"max_episode_steps": -1}).learn(5)
    assert resume(tmp_path / "run").steps == 5


def test_a_damaged_buffer_stops_a_resume_but_not_a_load(tmp_path):
    trainer = short_run("sac", "Pendulum-v1", out=tmp_path / "run").learn(100)
    content = bytearray((tmp_path / "run").read_bytes())
    row = trainer._algorithm.storage.data["next_0"][90]
    content[content.rindex(row.numpy().tobytes())] ^= 1
    (tmp_path / "run").write_bytes(content)
    assert_same(torchnorm.load(tmp_path / "run").state_dict(), trainer.agent.state_dict())
    with pytest.raises(torchnorm.CheckpointError, match="checksum of its 0/next_0"):
        resume(tmp_path / "run")


PEAK_OF = """
import json, sys, torchnorm
from torchnorm.training import resume
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
resume(sys.argv[1] + ".small", device="cpu")  # all imports
peaks = [peak()]
for opener in (torchnorm.load, lambda path: resume(path, device="cpu")):
    opener(sys.argv[1])
    peaks.append(peak())
print(json.dumps([value - peaks[0] for value in peaks[1:]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("rows", [1_500_000, pytest.param(5_300_000, marks=pytest.mark.slow)])
def test_loading_skips_the_buffer_and_resuming_holds_it_once(rows, tmp_path):
    trainer = short_run("sac", "Hopper-v5", buffer_size=rows).learn(9)
    torchnorm.save(trainer, tmp_path / "run.small")
    storage = trainer._algorithm.storage
    storage.data.zero_(), storage.size.fill_(rows)
    torchnorm.save(trainer, tmp_path / "run")
    size = os.path.getsize(tmp_path / "run")
    to_load, to_resume = json.loads(python("-c", PEAK_OF, tmp_path / "run").stdout)
    print(size, to_load, to_resume)
    assert to_load < 20e6 and 0.9 * size < to_resume < 1.2 * size
    (tmp_path / "run").unlink()


def test_runs_whose_long_names_start_alike_do_not_lock_each_other_out(tmp_path):
    def sweep_run(seed, **options):
        return short_run("ppo", "CartPole-v1", out=tmp_path / f"{'x' * 60}{seed}.pt", **options)

    class Meanwhile(Callback):
        def on_start(self, trainer):
            assert sweep_run(2).learn(3).steps == 3

    sweep_run(1, callbacks=[Meanwhile()]).learn(3)
    assert len(list(tmp_path.glob("x*.pt"))) == 2


def test_without_locks_a_marker_from_another_node_blocks_nothing(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    (tmp_path / ".run.pt.lock").write_text("1\nanother-node\n")
    short_run("ppo", "CartPole-v1", out=tmp_path / "run.pt").learn(3)
    assert resume(tmp_path / "run.pt").steps == 3


def test_the_users_own_handler_runs_after_the_save(tmp_path):
    class Terminate(Callback):
        def on_update(self, trainer, metrics):
            signal.raise_signal(signal.SIGTERM)

    path, steps_in_the_file = tmp_path / "run.pt", []
    before = signal.signal(signal.SIGTERM, lambda *_: steps_in_the_file.append(resume(path).steps))
    try:
        with pytest.raises(SystemExit):
            short_run("ppo", "CartPole-v1", out=path, callbacks=[Terminate()]).learn()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert steps_in_the_file == [48]


def test_a_numbered_checkpoint_may_be_moved_away(tmp_path):
    trainer = short_run("ppo", "CartPole-v1", callbacks=[SaveCheckpoints(tmp_path, 5, keep=1)])
    trainer.learn(5)
    (tmp_path / "step_000000005.pt").rename(tmp_path / "kept.pt")
    trainer.learn(5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.pt", "step_000000010.pt"]


def test_a_resume_opens_its_zip_as_often_for_many_keys_as_for_few(tmp_path, monkeypatch):
    opened, real = [], zipfile.ZipFile.__init__
    monkeypatch.setattr(zipfile.ZipFile, "__init__", lambda *a: opened.append(1) or real(*a))
    counts = []
    for keys in 2, 20:
        space = gym.spaces.Dict({str(i): gym.spaces.Box(0, 1, (1,)) for i in range(keys)})
        env_fn = functools.partial(Playback, space)
        torchnorm.save(short_run("ppo", env_fn=env_fn).learn(3), tmp_path / "run.pt")
        opened.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # this environment does not repeat itself
            resume(tmp_path / "run.pt", env_fn=env_fn)
        counts.append(len(opened))
    assert counts[0] == counts[1]


def test_a_run_under_nohup_outlives_its_terminal(heeded_signals):
    class HangUp(Callback):
        def on_step(self, trainer, step):
            signal.raise_signal(signal.SIGHUP)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert short_run("ppo", "Pendulum-v1", callbacks=[HangUp()]).learn(5).steps == 5


def test_the_first_compile_says_what_it_is_doing_once(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    trainer = short_run("ppo", "Pendulum-v1", compile=True, progress=True)
    said = [trainer.learn(1) and "Compiling" in capsys.readouterr().err for _ in range(2)]
    assert said == [True, False]
