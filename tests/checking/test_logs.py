"""`diagnose` with actions, its command, and `verify` where it cannot replay."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import torchnorm
from tests.support.linkage import (
    ECHOES,
    FEATURES,
    JOINTS,
    NAMES,
    POSITIONS,
    SPEEDS,
    Linkage,
    fitted_model,
    in_order,
    random_log,
    times,
)
from torchnorm.adapters.rsl_rl import EmpiricalNormalization
from torchnorm.agents import PPOAgent
from torchnorm.diagnosis.repairs import Outcome

MODEL, CYCLE = fitted_model(), [1, 2, 3, 0]


def agent_with_a_model():
    space = gym.spaces.Dict(actor=Linkage.observation_space, critic=gym.spaces.Box(0, 1, (3,)))
    agent = PPOAgent(space, Linkage.action_space, actor_keys=["actor"], critic_keys=["critic"])
    agent.obs_norm["actor"].update(random_log(3000)["observations"])
    agent._set_step_model(MODEL)
    agent.names = {**NAMES, "observations": {"actor": FEATURES}}
    return agent


def diagnosed(log, names=NAMES):
    return torchnorm.diagnose(torch.nn.Identity(), **log, model=MODEL, names=names)


@pytest.mark.parametrize("names", [NAMES, None], ids=["named", "unnamed"])
@pytest.mark.parametrize(
    "fault,cause,features,sources,factors",
    [
        ({"seen": in_order([0, 2, 1, 3])}, "permuted", [2, 3, 6, 7], [3, 2, 7, 6], []),
        ({"seen": in_order(CYCLE)}, "permuted", range(1, 9), [2, 3, 4, 1, 6, 7, 8, 5], []),
        ({"seen": in_order([1, 0, 2, 3], [ECHOES])}, "permuted", [9, 10], [10, 9], []),
        ({"driven": lambda a: a[CYCLE]}, "permuted_actions", range(4), [3, 0, 1, 2], []),
        ({"driven": lambda a: a * [1, -1, 1, 1]}, "flipped_actions", [1], [], [-1]),
        ({"driven": lambda a: a / 4}, "scaled_actions", range(4), [], [0.25] * 4),
        ({"seen": times(57.3, [13])}, "changed_units", [13], [], [57.3]),
        ({"seen": times(-1, [3, 7])}, "changed_units", [3, 7], [], [-1, -1]),
        ({"seen": times(-1, [0])}, "changed_units", [0], [], [-1]),
        ({"seen": times(0.05, SPEEDS)}, "changed_units", SPEEDS, [], [0.05] * 4),
        ({"seen": times(57.3, POSITIONS)}, "changed_units", POSITIONS, [], [57.3] * 4),
        ({"seen": times(1, [2], offset=1.5)}, "changed_units", [2], [], [1]),
        ({"seen": times(0, [6])}, "dead_sensor", [6], [], []),
    ],
)
def test_each_slip_is_named_with_its_repair(fault, cause, features, sources, factors, names):
    (finding,) = diagnosed(random_log(mass=1.15, **fault), names).findings
    assert (finding.cause, finding.features, finding.sources) == (cause, (*features,), (*sources,))
    assert finding.factors == pytest.approx(factors, rel=0.25)
    if factors == [1]:
        assert finding.offsets == pytest.approx([1.5], rel=0.2)


def test_another_simulators_order_in_both_and_two_slips_at_once_are_named():
    both = random_log(seen=in_order(CYCLE), driven=lambda a: a[np.argsort(CYCLE)])
    permuted, actions = diagnosed(both).findings
    assert permuted.message.startswith("joint_pos and joint_vel: hip holds knee, knee holds ankle")
    assert (
        actions.sources == (*CYCLE,)
        and "action 0 (hip) drives the joint of action 1" in actions.message
    )
    two = random_log(seen=lambda obs: times(20, SPEEDS)(in_order([1, 0, 2, 3])(obs)))
    assert [f.cause for f in diagnosed(two).findings] == ["changed_units", "permuted"]


@pytest.mark.parametrize("mass", [0.8, 1, 1.25])
def test_a_healthy_robot_with_a_steady_command_raises_no_alarm(mass):
    report = diagnosed(random_log(mass=mass, seen=times(0, [13])))
    assert report.ok and "as in training" in report.passed[-1] and not report.leads


def with_wandering_term(log, size, is_alike, mean=0.0, spread=1.0):
    """One more term, which no action moves: commands, or a scan whose heights are alike."""
    random, steps = np.random.default_rng(len(log["ended"])), len(log["ended"])
    values = random.normal(size=(steps, size))
    if is_alike:
        values = 0.95 * values[:, :1] + 0.3 * values
    for t in range(1, steps):
        values[t] = 0.95 * values[t - 1] + 0.3 * values[t]
    return log | {"observations": np.hstack([log["observations"], mean + spread * values])}


@pytest.mark.parametrize("size,is_alike", [(3, False), (100, True)], ids=["commands", "scan"])
def test_other_commands_or_other_ground_are_no_slip_but_their_units_are(size, is_alike):
    training = with_wandering_term(random_log(5000, seed=1), size, is_alike)
    obs, model = training["observations"], torchnorm.StepModel(len(FEATURES) + size, 4)
    model.update(obs[:-1], training["actions"][:-1], obs[1:], ~training["ended"][:-1])
    names = {**NAMES, "observations": [*FEATURES, *(f"outside/{i}" for i in range(size))]}

    def findings(mean, spread):
        log = with_wandering_term(random_log(), size, is_alike, mean, spread)
        return torchnorm.diagnose(torch.nn.Identity(), **log, model=model, names=names).findings

    assert findings(1.7, 0.2) == findings(-1, 1) == findings(0, 0.3) == findings(0, 1.5) == ()
    (finding,) = findings(0, 100)
    assert finding.factors == pytest.approx([100] * size, rel=0.4)


def test_a_delay_is_no_slip_that_it_knows():
    log = random_log()
    log["actions"] = np.roll(log["actions"], -2, 0)
    assert [finding.cause for finding in diagnosed(log).findings] == ["inconsistent"]
    log["observations"][:, ECHOES] = np.roll(log["observations"][:, ECHOES], -2, 0)
    assert [finding.cause for finding in diagnosed(log).findings] == ["different_dynamics"]


@pytest.mark.parametrize("spread", [0, 1])
def test_actions_from_another_column_do_not_pass(spread):
    """Torque moves a pendulum so little that the residuals alone would not show it."""
    env, rows = gym.make("Pendulum-v1", max_episode_steps=3000), []
    obs, random = env.reset(seed=0)[0], np.random.default_rng(0)
    for action in random.uniform(-1, 1, (2000, 1)):
        rows.append((obs, action, obs := env.step(action)[0]))
    before, actions, after = map(np.array, zip(*rows, strict=True))
    (model := torchnorm.StepModel(3, 1)).update(before, actions, after)
    check = functools.partial(torchnorm.diagnose, torch.nn.Identity(), before[:900], model=model)
    assert "and the actions" in check(actions=actions[:900]).passed[0]
    report = check(actions=spread * actions[1000:1900])
    assert "and the actions" not in str(report) and "other columns" in report.unchecked[0]


def test_a_model_of_a_few_steps_passes_nothing():
    few, log = torchnorm.StepModel(len(FEATURES), 4), random_log()
    few.update(log["observations"][:-1], log["actions"][:-1], log["observations"][1:])
    report = torchnorm.diagnose(torch.nn.Identity(), **log, model=few)
    assert not report.passed and "399 usable steps of 500" in report.unchecked[-1]


def at_rest():
    noise = np.random.default_rng(0).normal(0, 0.01, (400, 14))
    return {"observations": noise, "actions": noise[:, :4]}


@pytest.mark.parametrize(
    "log,reason",
    [
        (random_log(60, seen=in_order(CYCLE)), "59 usable steps"),
        (at_rest(), "stands still"),
        ({key: x.repeat(4, 0) for key, x in random_log().items()}, "rate"),
    ],
)
def test_dynamics_that_cannot_be_judged_are_not_checked(log, reason):
    report = diagnosed(log)
    assert report.ok and reason in report.unchecked[-1] and "as in training" not in str(report)


@pytest.mark.parametrize(
    "log,hint",
    [
        (random_log(substeps=3), "and the rate"),
        ({key: x[::2] for key, x in random_log(800).items() if key != "ended"}, "lack some"),
    ],
)
def test_another_rate_gets_no_repair(log, hint):
    report = diagnosed(log)
    assert {finding.cause for finding in report.findings} == {"inconsistent"}
    assert hint in str(report)


def test_a_slightly_other_rate_that_ends_the_search_does_not_pass(monkeypatch):
    def ends_at_a_rate(misfit, *_):
        return Outcome(misfit.base.at_rate(0.8), 5.0)

    monkeypatch.setattr("torchnorm.diagnosis.dynamics.best_repair", ends_at_a_rate)
    report = diagnosed(random_log())
    assert report.ok and "as in training" not in str(report) and "0.8 times" in report.unchecked[0]


def test_rows_with_nan_are_left_out_and_counted():
    log = random_log(seen=in_order(CYCLE))
    log["observations"][[10, 20], 3] = np.nan
    report = diagnosed(log)
    assert report.findings[0].cause == "permuted" and "4 steps with NaN" in report.unchecked[0]


def test_the_actors_entry_or_a_drop_in_is_enough_and_messages_have_names():
    agent, log = agent_with_a_model(), random_log(seen=times(57.3, [2]))
    for given in (log["observations"], {"actor": log["observations"]}):
        finding = torchnorm.diagnose(agent, given).findings[0]
        assert "feature 2 (joint_pos/knee)" in finding.message and finding.key == ("actor",)
    (finding,) = torchnorm.diagnose(agent, **log).findings
    assert finding.factors == pytest.approx([57.3], rel=0.2) and finding.key == ("actor",)
    (drop_in := EmpiricalNormalization(14)).update(torch.tensor(random_log()["observations"]))
    assert torchnorm.diagnose(drop_in, log["observations"]).findings[0].features == (2,)
    assert "takes a step model" in torchnorm.diagnose(drop_in, **log).unchecked[0]


@pytest.mark.parametrize(
    "change,message",
    [
        ({"actions": np.zeros((399, 4))}, r"actions needs the shape \(400, 4\)"),
        ({"ended": np.zeros(3)}, "ended needs"),
        ({"observations": np.zeros((400, 2, 14))}, "one environment after the other"),
        ({"observations": np.broadcast_to(0.0, (1_000_001, 1))}, "1,000,000 steps"),
    ],
)
def test_a_misshapen_log_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        diagnosed(random_log() | change)


@pytest.mark.parametrize("is_batch", [True, False])
def test_verify_names_a_slip_where_it_cannot_replay_and_plays_only_briefly(is_batch, tmp_path):
    seeds = iter(range(99))

    def make(**fault):
        makers = [functools.partial(Linkage, seed=next(seeds), **fault) for _ in range(4)]
        return gym.vector.SyncVectorEnv(makers) if is_batch else makers[0]()

    agent, actions = PPOAgent(Linkage.observation_space, Linkage.action_space), []
    agent.obs_norm.update(random_log()["observations"])
    torchnorm.save(agent, tmp_path / "a.pt", env=make, names=NAMES)
    report = torchnorm.verify(tmp_path / "a.pt", make(driven=lambda a: actions.append(a) or a))
    assert report.ok and "as in training" in str(report) and len(actions) <= 1200
    report = torchnorm.verify(tmp_path / "a.pt", make(driven=lambda a: a[[1, 0, 2, 3]]))
    assert [(f.cause, f.features) for f in report.findings] == [("permuted_actions", (0, 1))]


LOG = random_log(seen=in_order([0, 2, 1, 3]))
TABLE = np.column_stack([np.arange(400) / 50, *LOG.values()])
HEADER = ["time", *FEATURES, *JOINTS, "ended"]


def csv_text(header=HEADER, table=TABLE, mark=",", point=".", end="\n", title=""):
    rows = [[f"{value:.6f}".replace(".", point) for value in row] for row in table]
    return title + "".join(mark.join(row) + end for row in [*[header] * bool(header), *rows])


NUMBERED = ["t", *(f"obs_{i}" for i in range(14)), *(f"action_{i}" for i in range(4)), "done"]
SORTED = np.argsort(NUMBERED)
TEXTS = {
    "clean": csv_text(),
    "no header": csv_text(None),
    "spreadsheet": "\ufeff" + csv_text(mark=";", point=",", end="\r\n\r\n", title="Run 7;;\r\n"),
    "reversed": csv_text(HEADER[::-1], TABLE[:, ::-1], mark="\t"),
    "sorted as text": csv_text([NUMBERED[i] for i in SORTED], TABLE[:, SORTED]),
    "capitals": csv_text([name.upper() for name in HEADER[::-1]], TABLE[:, ::-1]),
    "units": csv_text(["s", *["rad"] * 19], title=",".join(HEADER) + "\n"),
    "savetxt": "# " + csv_text(mark=" "),
    "comments": csv_text(title="# 1,2,3\n") + "# " + csv_text(None, 9 * TABLE[:1]),
    "cut off": csv_text() + "8.0,0.1,0.",
}


@pytest.mark.parametrize("form", [*TEXTS, "npz", "npy"])
def test_the_command_reads_a_log_as_people_save_it(form, cli, tmp_path):
    torchnorm.save(agent_with_a_model(), "agent.pt")
    with open("log", "wb") as file:
        if form in TEXTS:
            file.write(TEXTS[form].encode())
        else:
            np.savez(file, **LOG) if form == "npz" else np.save(file, TABLE[:, 1:])
    finding = json.loads(cli("diagnose agent.pt log --json", code=3).out)["findings"][0]
    assert (finding["features"], finding["sources"]) == ([2, 3, 6, 7], [3, 2, 7, 6])


@pytest.mark.parametrize(
    "text,message",
    [
        (csv_text(HEADER[:-2], TABLE[:, :-2]), "'toe' 0 times"),
        (csv_text(None, TABLE[:, 3:-1]), "16 columns"),
        (csv_text().replace("0.020000,", "0.020000,oops,", 1), "line 3 has 21 values"),
        (csv_text().replace(f"{TABLE[1, 1]:.6f}", "oops", 1), "line 3 has 'oops'"),
        (csv_text(mark=";").replace(f"{TABLE[1, 1]:.6f}", "1,234", 1), "separators for thousands"),
        ("1," * 3000 + "1\n", "2000 columns"),
        (csv_text(HEADER[1:], TABLE[:, 1:]).replace(f"{TABLE[1, 1]:.6f}", "#DIV/0!", 1), "line 3"),
        ("only words\n", "no rows of numbers"),
    ],
    ids=range(8),
)
def test_a_log_that_cannot_be_read_for_certain_is_refused_by_cause(text, message, cli, tmp_path):
    torchnorm.save(agent_with_a_model(), "agent.pt")
    (tmp_path / "log.csv").write_text(text)
    assert message in cli("diagnose agent.pt log.csv", code=1).err


def test_the_file_on_the_robot_is_enough_and_the_repair_is_drawn(cli):
    torchnorm.export(agent_with_a_model(), "agent.onnx")
    np.savez("log.npz", actor=LOG["observations"], actions=LOG["actions"], dones=LOG["ended"])
    said = cli("diagnose agent.onnx log.npz --plot fit.png", code=3).out
    assert said.startswith("joint_pos and joint_vel: knee and ankle have changed places.")
    assert {(214, 39, 40, 255), (31, 119, 180, 255)} <= {
        c for _, c in Image.open("fit.png").getcolors(1 << 20)
    }
    np.savez("short.npz", **random_log(90))
    cli("diagnose agent.onnx short.npz --strict", code=4)


def test_columns_that_are_taken_by_their_order_are_named(cli, tmp_path):
    torchnorm.save(agent_with_a_model(), "agent.pt")
    (tmp_path / "log").write_text(csv_text([*"abcdefghijklmnopq", "reward"], TABLE[:, 1:-1]))
    assert "of actions o, p, q, reward." in cli("diagnose agent.pt log", code=3).err


def test_a_table_without_a_header_gives_the_same_as_with_one(cli, tmp_path):
    torchnorm.save(agent_with_a_model(), "agent.pt")
    for name in "clean", "no header":
        (tmp_path / name.replace(" ", "_")).write_text(TEXTS[name])
    assert cli("diagnose agent.pt clean --json", 3) == cli("diagnose agent.pt no_header --json", 3)


def test_a_log_without_actions_is_compared_with_the_statistics_alone(cli, tmp_path):
    torchnorm.save(agent_with_a_model(), "agent.pt")
    (tmp_path / "log").write_text(csv_text(FEATURES, random_log()["observations"]))
    assert "takes a log with the actions" in cli("diagnose agent.pt log --strict", code=4).out
