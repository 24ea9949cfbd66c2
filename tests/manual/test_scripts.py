"""The manual's diffs on the real scripts: each trains, is killed, goes on, and is exported.

The scripts are read from `../shared/scripts`. The one for Atari needs CleanRL's own pins.
"""

import os
import runpy
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.support.manual_diffs import patched, section
from tests.support.processes import ROOT, python
from torchnorm import RewardNorm

SCRIPTS = ROOT.parent / "shared/scripts"
pytestmark = pytest.mark.skipif(not SCRIPTS.exists(), reason="the scripts are absent")

STAND_INS = {
    "wandb.py": "init = log = lambda *arguments, **keywords: None",
    "environments/humanoid_bench_env.py": """
import gymnasium as gym, torch
class HumanoidBenchEnv:
    num_obs, num_actions, asymmetric_obs, max_episode_steps = 3, 1, False, 200
    def __init__(self, name, num_envs, **others):
        self.envs, self.num_envs = gym.make_vec("Pendulum-v1", num_envs, "sync"), num_envs
    def reset(self):
        return torch.tensor(self.envs.reset(seed=0)[0])
    def step(self, actions):
        obs, reward, _, ended = map(torch.tensor, self.envs.step(2 * actions.numpy())[:4])
        if ended.any():
            next_obs = torch.tensor(self.envs.reset()[0])
        infos = {"time_outs": ended, "observations": {"raw": {"obs": obs}}}
        return next_obs if ended.any() else obs, reward.float(), ended, infos
""",
}
AT_THE_END = """
    torch.manual_seed(0)
    inputs = agent_norm.inverse(torch.randn(5, *agent_norm._sample().shape))
    torch.save((inputs, agent(inputs)[0], agent_norm.summary()['count']), os.environ['RESULT'])
    torchnorm.export(agent, "policy.onnx", inputs.shape[1:], observations=inputs)
"""


def page(heading):
    return section("docs/scripts.md", heading)


def cleanrl():
    source = (SCRIPTS / "cleanrl/ppo_continuous_action.py").read_text()
    change = section("README.md", "In a single-file script")
    flags = "--env-id InvertedPendulum-v4 --total-timesteps 20480 --num-envs 4 --num-steps 512"
    return patched(source, change, page("Saving and pre-emption")), flags, 20480 + 2048


def leanrl():
    source = (SCRIPTS / "leanrl/ppo_continuous_action_torchcompile.py").read_text()
    source = source.replace("    pbar = tqdm.tqdm(range(1, args.num_iterations + 1))\n", "")
    resuming = page("Saving and pre-emption").replace(
        "# TRY NOT TO MODIFY: record rewards for plotting purposes",
        "if global_step_burnin is not None and iteration % 10 == 0:",
    )
    source = source.replace("in pbar:", "in range(1, args.num_iterations + 1):")
    source = source.replace("pbar.set_description", "print")
    flags = "--env-id InvertedPendulum-v4 --total-timesteps 20480 --num-envs 32 --num-steps 32"
    source += "    assert torch.equal(agent_inference(next_obs), agent(next_obs))\n"
    return patched(source, page("LeanRL"), resuming), f"{flags} --compile", 20480 + 1024


def fasttd3():
    source = (SCRIPTS / "fasttd3/train.py").read_text().replace('"egl"', '"disable"')
    flags = "--no-cuda --no-use-wandb --reward-normalization --num-envs 16 --batch-size 256"
    flags += " --total-timesteps 1600 --buffer-size 2000 --save-interval 400 --eval-interval 800"
    flags += " --render-interval 0 --critic-hidden-dim 128 --actor-hidden-dim 64 --tau 0.02"
    flags += " --actor-learning-rate 2e-3 --critic-learning-rate 2e-3 --v-min -10 --v-max 10"
    samples = 1600 * 16 + (1600 - 11) * 2 * 2 * 256  # it also learns from what it replays
    return patched(source, page("FastTD3")), flags, samples


def lstm():
    pytest.importorskip("ale_py")
    source = (SCRIPTS / "cleanrl/ppo_atari_lstm.py").read_text()
    resuming = page("Saving and pre-emption").replace(
        "+        agent.reward_norm.reset_returns()\n", ""
    )
    flags = "--env-id ALE/Tetris-v5 --total-timesteps 1024 --num-envs 4 --num-steps 32"
    return patched(source, page("Pixels and an LSTM"), resuming), flags, (4 + 1024) * 84 * 84


def killed_after_its_first_save(arguments, env):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], str(ROOT)])}
    process = subprocess.Popen([sys.executable, *arguments], env=env)
    while process.poll() is None and not os.path.exists("run.pt"):
        time.sleep(0.02)
    process.kill()
    return process.wait() == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("make", [cleanrl, leanrl, fasttd3, lstm])
def test_a_script_is_killed_goes_on_and_acts_alike_in_a_fresh_process(make, tmp_path, monkeypatch):
    source, flags, samples = make()
    ending = AT_THE_END.replace("agent_norm", "agent[0]" if make is fasttd3 else "agent.obs_norm")
    last_line = '\n\nif __name__ == "__main__":\n    main()\n'
    source = source.removesuffix(last_line) + ending + last_line * source.endswith(last_line)
    for name, text in {**STAND_INS, "script.py": source}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    paths = [SCRIPTS / "cleanrl", SCRIPTS / "fasttd3", os.environ.get("PYTHONPATH", "")]
    env, arguments = {"PYTHONPATH": os.pathsep.join(map(str, paths))}, ["script.py", *flags.split()]

    assert killed_after_its_first_save(arguments, env)
    print(python(*arguments, env={**env, "RESULT": "resumed.pt"}).stdout[-300:])
    python(*arguments, env={**env, "RESULT": "fresh.pt"})  # which only loads
    (inputs, actions, count), fresh = torch.load("resumed.pt"), torch.load("fresh.pt")
    assert count == samples == fresh[2]
    assert torch.equal(fresh[0], inputs) and torch.equal(fresh[1], actions)


@pytest.mark.parametrize("bonus", [0, 100])
def test_rewards_are_scaled_as_by_fasttd3(bonus):
    utilities = runpy.run_path(str(SCRIPTS / "fasttd3/fast_td3_utils.py"))
    theirs, all_returns = utilities["RewardNormalizer"](0.99, "cpu", g_max=10).double(), []
    ours = RewardNorm(0.99, clear="before", eps=1e-16, clip=None, return_bound=10)
    for _ in range(300):
        done = (torch.rand(64) < 0.02).double()
        reward = torch.randn(64).double() + bonus * done
        theirs.update_stats(reward, done)
        all_returns.append(theirs.G)
        # Its own merge of variances takes the gap to the new mean, where Chan's takes the old one.
        theirs.G_rms._std.copy_(torch.cat(all_returns).std(correction=0))
        torch.testing.assert_close(ours.observe(reward, done), theirs(reward), rtol=1e-6, atol=0)
