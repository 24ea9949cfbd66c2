import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchnorm
from tests.support import simulators as sims
from tests.support.runs import Recorder, saved_state, short_run
from tests.support.truth import assert_same, snapshot
from torchnorm.training import Callback, SaveBest, SaveCheckpoints, resume


class Diary(Callback):
    def __init__(self):
        self.events = []

    def on_start(self, trainer):
        self.events.append("start")

    def on_update(self, trainer, metrics):
        self.events.append(trainer.steps)
        trainer.stop()

    def on_end(self, trainer):
        self.events.append("end")


def test_a_callback_can_stop_a_run_which_is_saved_and_goes_on_unchanged(tmp_path):
    trainer = short_run("ppo", "CartPole-v1", callbacks=[diary := Diary()], out=tmp_path / "run")
    assert trainer.learn().learn().steps == resume(tmp_path / "run", device="cpu").steps == 96
    assert diary.events == ["start", 48, "end", "start", 96, "end"]
    assert_same(snapshot(trainer.agent), snapshot(short_run("ppo", "CartPole-v1").learn(96).agent))


def test_logs_of_a_batch_have_the_usual_measures_at_the_steps_where_they_happened(tmp_path):
    options = {"callbacks": [seen := Recorder()], "log_dir": tmp_path, "num_steps": 20}
    short_run("ppo", env_fn=lambda: sims.SavedPendulums(4), **options).learn(160)
    log = EventAccumulator(str(tmp_path)).Reload()
    lengths = [(event.step, event.value) for event in log.Scalars("charts/episodic_length")]
    assert lengths == [(52, 13), (104, 13), (156, 13)]
    first = np.mean([episode.total_reward for episode in seen.episodes[:4]])
    assert log.Scalars("charts/episodic_return")[0].value == pytest.approx(first)
    assert seen.metrics[0]["losses/entropy"] == pytest.approx(0.5 * np.log(2 * np.pi * np.e))
    names = (
        "losses/approx_kl losses/clip_fraction losses/explained_variance charts/steps_per_second"
    )
    for name in names.split():
        logged = [event.value for event in log.Scalars(name)]
        assert logged == pytest.approx([metrics[name] for metrics in seen.metrics], rel=1e-6)


def test_the_best_agent_is_kept_also_across_a_resume(tmp_path):
    trainer, best = short_run("ppo", "CartPole-v1").learn(48), SaveBest(tmp_path / "best")
    best.on_evaluation(trainer, 1e3)
    kept = snapshot(trainer.agent)
    torchnorm.save(trainer, tmp_path / "run")
    options = {"callbacks": [SaveBest(tmp_path / "best")], "progress": False, "device": "cpu"}
    resume(tmp_path / "run", **options).learn(96)
    assert_same(snapshot(torchnorm.load(tmp_path / "best")), kept)
    with pytest.raises(FileExistsError, match="overwrite"):
        short_run("ppo", "CartPole-v1", callbacks=[SaveBest(tmp_path / "best")]).learn(1)


def test_the_best_agent_is_that_of_the_best_evaluation_on_a_batch_of_its_own(tmp_path):
    made = []
    options = {"eval_every": 192, "eval_episodes": 3, "learning_rate": 0.03}
    options["eval_env_fn"] = lambda: made.append(sims.SavedPendulums(2)) or made[-1]
    best = SaveBest(tmp_path / "best")
    trainer = short_run("ppo", env_fn=lambda: sims.SavedPendulums(4), callbacks=[best], **options)
    returns = [value for _, value in trainer.learn().evaluations]
    assert len(made) == 1 and len(set(returns)) == 4
    again = torchnorm.evaluate(torchnorm.load(tmp_path / "best"), made[0], 3, 1 << 31)
    assert again.mean_return == best.best_return == max(returns)


def test_numbered_checkpoints_resume_exactly_and_old_ones_go(tmp_path):
    saver = SaveCheckpoints(tmp_path / "all", every=30, keep=2)
    whole = short_run("sac", "Pendulum-v1", callbacks=[saver]).learn(130)
    paths = sorted((tmp_path / "all").iterdir())
    assert [path.name for path in paths] == ["step_000000090.pt", "step_000000120.pt"]
    resumed = resume(paths[0], progress=False, device="cpu").learn(40)
    assert_same(saved_state(resumed, tmp_path / "a"), saved_state(whole, tmp_path / "a"))
    with pytest.raises(FileExistsError, match="holds checkpoints"):
        short_run("sac", "Pendulum-v1", callbacks=[saver]).learn(1)


def test_training_leaves_torchs_generator_as_it_was():
    trainer, before = short_run("ppo", env_fn=lambda: sims.Pendulums(4)), torch.get_rng_state()
    trainer.learn(200)
    assert_same(torch.get_rng_state(), before)


def test_the_mean_return_is_that_of_the_last_100_episodes():
    seen, short = Recorder(), {"max_episode_steps": 2}
    trainer = short_run("ppo", "Pendulum-v1", env_kwargs=short, callbacks=[seen]).learn(220)
    returns = [episode.total_reward for episode in seen.episodes]
    assert len(returns) == 110 and trainer.mean_return == pytest.approx(sum(returns[10:]) / 100)
