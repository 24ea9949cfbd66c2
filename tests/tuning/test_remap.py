import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

import torchnorm
from tests.support.envs import Camera
from tests.support.managed import Managed, last_action, term
from tests.support.runs import TRAINERS, as_tensors, lively_agent, observations, short_run
from tests.support.truth import assert_close, assert_same, assert_statistics, snapshot
from tests.support.tuned import (
    ACTIONS,
    DATA,
    ZOO,
    ByHand,
    Script,
    all_outputs,
    box,
    rows,
    with_data,
)
from torchnorm import ConcatObs, ObsNorm, StepModel, remap
from torchnorm.agents import PPOAgent, SACAgent
from torchnorm.importers import agent_from_sb3


def gathered(x, sources):
    """New features get values that would show."""
    return torch.stack([torch.full_like(x[:, 0], 7) if i is None else x[:, i] for i in sources], 1)


def reloaded(agent, tmp_path):
    torchnorm.save(agent, tmp_path / "agent.pt")
    return torchnorm.load(tmp_path / "agent.pt")


@pytest.mark.parametrize("kind", TRAINERS)
def test_features_are_added_moved_and_held_at_their_mean(kind, tmp_path, device):
    x, sources = rows(4), [3, None, 0, 2, None]
    agent = with_data(TRAINERS[kind].ALGORITHM.AGENT(box(4), ACTIONS).to(device), x)
    held = x.clone()
    held[:, 1] = x[:, 1].mean()
    expected = all_outputs(agent, held.to(device))
    assert remap(agent, sources) is agent
    for one in agent, reloaded(agent, tmp_path).to(device), copy.deepcopy(agent):
        assert_close(all_outputs(one, gathered(x, sources).to(device)), expected)
    agent.obs_norm.update(more := rows(5))
    seen = gathered(x, sources)
    seen[:, [1, 4]] = torch.nan
    assert_statistics(agent.obs_norm, torch.cat([seen, more]))


class Wider(gym.ObservationWrapper):
    """The old features backwards, and two new ones that are far from 0."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id))
        size = self.env.observation_space.shape[0]
        self.observation_space, self.sources = box(size + 2), [None, *range(size)[::-1], None]

    def observation(self, obs):
        return np.array([100 + obs[0], *obs[::-1], 50 - obs[1]], obs.dtype)


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_the_result_trains_resumes_verifies_and_exports(kind, tmp_path):
    agent, wider = (
        short_run(kind, "Pendulum-v1").learn().agent,
        functools.partial(Wider, "Pendulum-v1"),
    )
    with pytest.warns(UserWarning, match="step model .* dropped"):
        remap(agent, wider().sources)
    short_run(kind, env_fn=wider, agent=agent, out=tmp_path / "run.pt").learn(400)
    assert agent.obs_norm.running_mean[0] > 99 and agent.actor.layers[0].weight[:, 0].any()
    torchnorm.training.resume(tmp_path / "run.pt", env_fn=wider, progress=False).learn(100)
    report = torchnorm.verify(tmp_path / "run.pt", wider)
    assert report.ok and not report.unchecked
    torchnorm.export(agent, tmp_path / "agent.pt2")
    x = torch.from_numpy(observations(wider(), 4))
    assert_close(torch.export.load(tmp_path / "agent.pt2").module()(x), agent(x))
    assert_close(torch.jit.script(agent)(x), agent(x))


def test_ppo_learns_the_statistics_of_new_features_before_its_first_gradient_step():
    agent, wider = (
        lively_agent(env=gym.make("Pendulum-v1"), normalize_value=True),
        Wider("Pendulum-v1"),
    )
    remap(agent, wider.sources)
    seen = []
    agent.actor.register_forward_pre_hook(
        lambda _, x: seen.append(x[0][:, 0].abs().max()) if torch.is_grad_enabled() else None
    )
    short_run("ppo", env_fn=lambda: wider, agent=agent, hidden_sizes=(16,)).learn(48)
    assert seen and max(seen) < 5
    assert agent.obs_norm.running_count.tolist() == [96, 98, 98, 98, 96]


def test_entries_are_added_and_dropped_beside_an_image_and_a_discrete_one(tmp_path):
    space = Dict(a=box(2), image=Box(0, 255, (3, 8, 8), np.uint8), m=Discrete(3), z=box(3))
    batch = gym.vector.utils.batch_space(space, 32)
    batch.seed(0)
    obs = as_tensors(batch.sample())
    agent = with_data(SACAgent(space, ACTIONS), obs)
    agent.obs_norm.clip = 4
    expected = all_outputs(agent, {**obs, "a": obs["a"].mean(0).expand(32, 2)})
    remap(agent, {"a": [], "n": [None] * 4, "z": [2, 1, 0, None]})
    new = {**obs, "n": rows(4, 32), "z": gathered(obs["z"], [2, 1, 0, None])}
    del new["a"]
    for one in agent, reloaded(agent, tmp_path):
        assert_close(all_outputs(one, new), expected)
        assert one.obs_norm["n"].clip == 4 and not one.obs_norm["n"].running_count.any()
    assert list(agent.state_dict()) == list(reloaded(agent, tmp_path).state_dict())


def test_the_actors_and_the_critics_entries_change_apart(tmp_path):
    obs = {"policy": rows(3), "critic": rows(4)}
    keys = {"actor_keys": ["policy"], "critic_keys": ["critic"]}
    agent = with_data(PPOAgent({"policy": 3, "critic": 4}, ACTIONS, **keys), obs)
    expected, weight = all_outputs(agent, obs), agent.actor.layers[0].weight
    remap(agent, [None, 3, 2, 1, 0], key="critic")
    assert agent.actor.layers[0].weight is weight
    with pytest.warns(UserWarning, match="actor now needs"):
        remap(agent, [None], key="scan")
    new = {**obs, "critic": gathered(obs["critic"], [None, 3, 2, 1, 0]), "scan": rows(1)}
    assert_close(all_outputs(reloaded(agent, tmp_path), new), expected)
    assert agent._options["actor_keys"] == ("policy", "scan")


def test_a_table_in_a_tuple_takes_its_shape_from_the_space(tmp_path):
    obs = rows(2), rows(6).reshape(-1, 2, 3)
    agent = with_data(PPOAgent(Tuple([box(2), box(2, 3)]), ACTIONS), obs)
    expected, sources = agent(obs), [None, None, None, *range(6)]
    with pytest.raises(ValueError, match="space="):
        remap(agent, sources, key=1)
    remap(agent, sources, key=1, space=box(3, 3))
    longer = gathered(obs[1].flatten(1), sources).reshape(-1, 3, 3)
    assert_close(reloaded(agent, tmp_path)((obs[0], longer)), expected)


def test_bounds_and_the_step_model_follow_their_features():
    agent = short_run("ppo", "Pendulum-v1").learn(96).agent
    steps = rows(3), torch.randn(64, 1), rows(3)
    agent._set_step_model(StepModel(3, 1))
    agent.step_model.update(*steps)
    remap(agent, [2, 0])
    truth = StepModel(2, 1)
    truth.update(steps[0][:, [2, 0]], steps[1], steps[2][:, [2, 0]])
    torch.testing.assert_close(agent.step_model.state_dict(), truth.state_dict())
    assert (agent._obs_spec.low, agent._obs_spec.high) == ((-8, -1), (8, 1))


def test_an_imported_stack_of_frames_grows_at_its_old_end_or_in_every_frame(tmp_path):
    load = functools.partial(agent_from_sb3, *sorted(DATA.glob("imported/ppo_stacked.*"))[::-1])
    agent = load()
    frames, size = agent._stacked_frames, agent._obs_spec.size
    width, x = size // frames, agent.obs_norm.inverse(torch.randn(8, size))
    x[:4, :width] = 0  # as at an episode's start
    longer = [None] * width + list(range(size))
    wider = [i for f in range(frames) for i in (*range(f * width, (f + 1) * width), None)]
    for sources, count in (longer, frames + 1), (wider, frames):
        changed, new = reloaded(remap(load(), sources), tmp_path), gathered(x, sources)
        new[:4, : len(sources) - size + width if count > frames else width + 1] = 0
        assert changed._stacked_frames == count
        assert_close(changed(new), agent(x))
    with pytest.raises(ValueError, match="stack of"):
        remap(agent, list(range(size))[::-1])


def test_imported_agents_train_on(tmp_path):
    agent = agent_from_sb3(DATA / "imported/sac.zip", DATA / "imported/sac.pkl")
    remap(agent, [None, *range(4)], space=box(5))
    assert "targets" not in agent._inheritance and "log_alpha" in agent._inheritance
    robot = torchnorm.load(DATA / "robots/rsl_rl-5.5.1-normalized/model_1.pt")
    obs = {key: rows(leaf.size) for key, leaf in robot._obs_spec.entries}
    expected, sources = all_outputs(robot, obs), [None, *range(obs["policy"].shape[1])]
    robot = reloaded(remap(robot, sources, key="policy"), tmp_path)
    assert_close(all_outputs(robot, {**obs, "policy": gathered(obs["policy"], sources)}), expected)
    shapes = {name: weight.shape for name, weight in robot.named_parameters()}
    averages = robot._inheritance["adam"]
    assert averages and all(state["exp_avg"].shape == shapes[k] for k, state in averages.items())


def test_what_cannot_be_done_in_full_is_said():
    with pytest.warns(UserWarning, match="held at 0"):
        remap(PPOAgent(box(3), ACTIONS, normalize_obs=False), [0, 1])
    agent = with_data(PPOAgent(box(3), ACTIONS), rows(3))
    agent.obs_norm.freeze()
    with pytest.warns(UserWarning, match="stopped learning"):
        remap(agent, [0, 1, 2, None])
    assert agent.obs_norm.is_frozen


class LongerHistory(Managed):
    single_observation_space = Dict(policy=box(9))

    def __init__(self):
        super().__init__()
        manager, terms = self.observation_manager, vars(self.observation_manager.cfg.policy)
        terms["joint_pos"].history_length, terms["actions"] = 3, term(last_action)
        manager.active_terms = {"policy": ["actions", "joint_pos", "one"]}
        manager.group_obs_term_dim = {"policy": [(2,), (6,), (1,)]}

    def reset(self, seed=None):
        return {"policy": torch.randn(4, 9)}, {}


def test_the_command_goes_by_names(cli):
    agent = short_run("ppo", env_fn=Managed, out="old.pt").learn(400).agent
    flags = f"--env-fn {__name__}:LongerHistory --out new.pt"
    assert "['policy']: 7 kept, 2 new, 1 dropped" in cli(f"remap old.pt {flags}").err
    new, x = torchnorm.load("new.pt"), torch.randn(5, 8)
    x[:, 0] = agent.obs_norm["policy"].running_mean[0]
    sources = [6, 7, None, None, 1, 2, 3, 4, 5]
    assert_close(new({"policy": gathered(x, sources)}), agent({"policy": x}))
    assert new.names == torchnorm.names_of(LongerHistory()) and new.step_model.count
    cli(f"verify new.pt --env-fn {__name__}:LongerHistory")
    assert "exists" in cli(f"remap old.pt {flags}", 1).err
    assert "no names" in cli("remap old.pt --env-id Pendulum-v1 --out other.pt", 1).err
    torchnorm.save(lively_agent(), "plain.pt")
    assert "names_of(old_env)" in cli(f"remap plain.pt {flags} --overwrite", 1).err


def named_agent():
    agent = with_data(PPOAgent(box(3), ACTIONS), rows(3))
    agent.names = {"observations": ["joint_pos/hip", "joint_pos/knee", "height/0"]}
    return agent


def test_names_follow_indices_and_may_be_mixed_with_them():
    agent = remap(named_agent(), ["height/0", None, 0])
    assert remap(agent, [None, 0, 1, 2]).names["observations"] == [
        *("new/1", "height/0", "new/0", "joint_pos/hip")
    ]


@pytest.mark.parametrize(
    "sources,options,message",
    [
        ([0, 3], {}, "index 3 is out of range"),
        ([-1], {}, "index -1 is out of range"),
        ([1, 1], {}, r"1 \(joint_pos/knee\) is a source 2 times"),
        ([0.0], {}, "no index"),
        ([True], {}, "no index"),
        ([], {}, "outermost entries"),
        ("height/0", {}, "must be a list"),
        (["speed", None], {}, "no feature 'speed'"),
        (["speed", "angle"], {}, "no feature 'speed'"),
        (["joint_pos/hip", "joint_pos/kne"], {}, "Did you mean 'joint_pos/knee'"),
        (["height/0", "a", "a"], {}, "'a' more than once"),
        ([0], {"key": "policy"}, "no dict"),
        ([0, 1], {"space": box(3)}, "for 2 features"),
        ([0], {"layers": ["actor.layers.2"]}, "'actor.layers.2' has 64 inputs"),
        ([0], {"layers": ["head"]}, "'head', which is none"),
    ],
)
def test_bad_sources_are_refused_and_change_nothing(sources, options, message):
    before = snapshot(agent := named_agent())
    with pytest.raises((ValueError, TypeError), match=message):
        remap(agent, sources, **options)
    assert_same(snapshot(agent), before)
    assert agent._is_stock() and len(agent.names["observations"]) == 3


def test_bad_entries_are_refused_and_change_nothing():
    before = snapshot(agent := lively_agent(env=Camera()))
    kinds = {
        len(leaf.shape) if leaf.kind == "Box" else 0: key for key, leaf in agent._obs_spec.entries
    }
    for sources, message in [
        ({kinds[1]: [0], kinds[3]: [0]}, f"{kinds[3]}'. is an image"),
        ({kinds[0]: [0]}, "only a Box"),
        ({kinds[1]: ["a"]}, "no names"),
        ({"other": [0]}, "no such entry"),
        ([0], "key="),
    ]:
        with pytest.raises(ValueError, match=message):
            remap(agent, sources)
    assert_same(snapshot(agent), before)


def test_a_users_module_becomes_the_one_that_its_class_builds():
    module, x, sources = Script(3), rows(3), [2, None, 1, 0]
    module.norm.update(x)
    expected = module.actor(x), module.critic(x)
    (built := Script(4)).load_state_dict(remap(module, sources).state_dict())
    for one in module, built:
        assert_close(one.actor(gathered(x, sources)), expected[0])
        assert_close(one.critic(gathered(x, sources)), expected[1])


@pytest.mark.parametrize("order", [None, ["z", "mode", "b"]])
def test_a_users_dict_module(order):
    def build(space, order):
        concat = ConcatObs(space, order=order)
        return nn.Sequential(ObsNorm(space), concat, nn.Linear(concat.out_features, 2))

    module = build(Dict(b=box(2), mode=Discrete(3), z=box(3)), order)
    module[0].update(obs := {"b": rows(2), "mode": torch.arange(64) % 3, "z": rows(3)})
    expected = module({**obs, "b": obs["b"].mean(0).expand(64, 2)})
    remap(module, {"a": [None], "b": [], "z": [1, 2, 0]})
    built = build(Dict(a=box(1), mode=Discrete(3), z=box(3)), order and ["a", "mode", "z"])
    built.load_state_dict(module.state_dict())
    for one in module, built:
        assert_close(
            one({"a": rows(1), "mode": obs["mode"], "z": obs["z"][:, [1, 2, 0]]}), expected
        )


def test_layers_that_are_called_by_hand_must_be_named_and_are_checked():
    module, x, state = ByHand(), rows(3), torch.get_rng_state()
    expected, before = module(x), snapshot(module)
    for layers, message in [
        (None, "layers="),
        (["first"], "'q' reads the normalizer too"),
        (["first", "q"], "'q' has 6 inputs"),
        ({"first": 0, "q": 0}, "'q' does not read"),
        ({"first": 0, "second": 0, "q": 2}, "'second' does not read"),
    ]:
        with pytest.raises(ValueError, match=message):
            remap(module, [2, 1, 0], layers=layers)
        assert_same(snapshot(module), before)
    remap(module, [2, None, 1, 0], layers={module.first: 0, "q": 2})
    assert_close(module(gathered(x, [2, None, 1, 0])), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_agent_with_a_network_of_its_own_needs_only_that_named():
    actor = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    agent, x = PPOAgent(box(3), ACTIONS, actor=actor), rows(3)
    agent.obs_norm.update(x)
    expected = all_outputs(agent, x)
    with pytest.raises(ValueError, match="layers of actor"):
        remap(agent, [2, None, 1, 0])
    remap(agent, [2, None, 1, 0], layers=actor[0])
    assert_close(all_outputs(agent, gathered(x, [2, None, 1, 0])), expected)


@pytest.mark.parametrize("change", [remap, torchnorm.keeping_outputs])
def test_layers_that_cannot_follow_are_refused(change):
    def sequence(*layers):
        return nn.Sequential(ObsNorm(3), *layers)

    shared = Script(3)
    shared.actor[3] = nn.Linear(3, 3)
    shared.actor[3].weight = shared.actor[1].weight
    for module, layers, message in [
        (sequence(nn.Linear(3, 2, bias=False)), None, "'1' has no bias"),
        (sequence(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))), None, "parametrization"),
        (sequence(nn.utils.spectral_norm(nn.Linear(3, 2))), None, "parametrization"),
        (sequence(nn.Tanh(), nn.Linear(3, 2)), None, "layers="),
        (Script(3), ["actor.3"], "'actor.3' does not read the normalizer, but a Tanh"),
        (shared, None, "shares its weight"),
        (nn.ModuleList([Script(3), Script(3)]), None, "one ObsNorm"),
        (nn.Sequential(named_agent()), None, "Pass the agent itself"),
        (ObsNorm(3), None, "one ObsNorm"),
    ]:
        with pytest.raises(ValueError, match=message):
            change(module, *[[0, 1]] * (change is remap), layers=layers)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_an_older_optimizer_or_trainer_refuses_to_go_on(kind):
    optimizer = kind((module := Script(3)).parameters(), lr=0.1)
    remap(module, [2, 1, 0]).actor(rows(3)).sum().backward()
    with pytest.raises(RuntimeError, match="new optimizer"):
        optimizer.step()
    kind(module.parameters(), lr=0.1).step()
    trainer = short_run("ppo", "Pendulum-v1").learn(48)
    remap(trainer.agent, [2, 1, 0])
    with pytest.raises(RuntimeError, match="new trainer"):
        trainer.learn(48)


def test_networks_that_share_a_normalizer_cannot_be_remapped_one_by_one():
    module = Script(3)
    with pytest.raises(ValueError, match="StepModel cannot"):
        remap(module, [None] * 400)
    remap(module.actor, [2, 1, 0])
    with pytest.raises(ValueError, match="holds all networks"):
        remap(module.critic, [2, 1, 0])


def test_compiled_code_follows():
    agent, x = named_agent(), rows(3)
    expected = (compiled := torch.compile(agent, backend="aot_eager", fullgraph=True))(x)
    for sources in [2, 1, 0], [2, 1, 0, None]:
        assert remap(compiled, sources) is compiled
        assert_close(compiled(x := gathered(x, sources)), expected)


@pytest.mark.skipif(not ZOO.is_dir(), reason="the RL Zoo's files are not at hand")
@pytest.mark.filterwarnings("ignore")
def test_the_zoos_hopper_keeps_its_actions_and_its_return():
    agent = agent_from_sb3(ZOO / "ppo-Hopper-v3.zip", ZOO / "ppo-Hopper-v3.pkl")
    x, wider = agent.obs_norm.inverse(torch.randn(500, 11)), Wider("Hopper-v4")
    expected, returns = agent(x), [torchnorm.evaluate(agent, "Hopper-v4", 10).mean_return]
    new = gathered(x, wider.sources)
    assert_close(remap(agent, wider.sources)(new), expected)
    returns.append(torchnorm.evaluate(agent, wider, 10).mean_return)
    with torchnorm.keeping_outputs(agent):
        agent.obs_norm.limit_count(100)
        agent.obs_norm.update(1.5 * new + 0.2)
    assert_close(agent(new), expected)
    returns.append(torchnorm.evaluate(agent, wider, 10).mean_return)
    print("Hopper, as imported, remapped and rescaled:", returns)
    assert np.ptp(returns) < 0.02 * returns[0]
